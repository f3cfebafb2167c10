// One transport drives both clips. The one that is heard leads, so that its sound never skips.
const MOST_DRIFT = 0.04;
for (const player of document.querySelectorAll(".player")) {
  const clips = [...player.querySelectorAll("video")];
  const [button, time, hear] = ["button", "input", "select"].map((tag) => player.querySelector(tag));
  const leader = () => clips[hear ? hear.value : 1];
  const seek = (seconds) => clips.forEach((clip) => { clip.currentTime = seconds; });

  function follow() {
    const lead = leader(), other = clips.find((clip) => clip !== lead);
    const gap = lead.currentTime - other.currentTime;
    time.value = lead.currentTime / lead.duration;
    if (lead.paused || player.offsetParent === null) {
      stop();
      return;
    }
    // Seeking stalls a clip, so a small gap is closed by speed.
    if (Math.abs(gap) > 10 * MOST_DRIFT && !other.seeking) other.currentTime = lead.currentTime;
    other.playbackRate = Math.abs(gap) < MOST_DRIFT / 4 ? 1 : gap > 0 ? 1.5 : 0.5;
    lead.playbackRate = 1;
    requestAnimationFrame(follow);
  }

  function stop() {
    clips.forEach((clip) => clip.pause());
    if (!leader().ended) seek(leader().currentTime);
    button.textContent = "Play";
  }

  button.onclick = () => {
    if (!leader().paused) return stop();
    document.querySelectorAll("video").forEach((clip) => clip.pause());
    if (leader().ended) seek(0);
    clips.forEach((clip) => clip.play().catch(stop));
    button.textContent = "Pause";
    follow();
  };
  time.oninput = () => seek(time.value * (leader().duration || 0));
  if (hear) hear.oninput = () => clips.forEach((clip) => { clip.muted = clip !== leader(); });
}
