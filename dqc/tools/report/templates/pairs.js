// Only a page of pairs is laid out at a time, so that hundreds of them stay quick.
const FIRST = 6, MORE = 24;
const [pairs, candidate, search, apart, count, more] =
  ["pairs", "candidate", "search", "apart", "count", "more"].map((id) => document.getElementById(id));
let limit = FIRST;

function show(newLimit) {
  limit = newLimit;
  let matching = 0;
  for (const card of pairs.children) {
    const matches = (candidate.value === "" || card.dataset.candidate === candidate.value) &&
      card.querySelector(".prompt").textContent.toLowerCase().includes(search.value.toLowerCase());
    card.hidden = !matches || ++matching > limit;
  }
  count.textContent = `${Math.min(limit, matching)} of ${matching} pairs`;
  more.hidden = matching <= limit;
}

candidate.oninput = search.oninput = () => show(FIRST);
more.onclick = () => show(limit + MORE);
apart.oninput = () => pairs.classList.toggle("apart", apart.checked);
pairs.oninput = ({ target }) => target.closest(".slider")?.style.setProperty("--at", `${target.value}%`);
show(FIRST);
