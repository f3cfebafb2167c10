import os
import unicodedata

import av
import numpy as np
import pytest
from PIL import Image

import dqc
from dqc.generation.media import Media
from dqc.generation.pictures import opened

pytestmark = pytest.mark.usefixtures("without_lpips")
ONE, OTHER = np.random.default_rng(0).integers(0, 256, (2, 3, 16, 16, 3), dtype=np.uint8)


def picture(path, frames=ONE, alpha=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = map(Image.fromarray, frames)
    if alpha is not None:
        first.putalpha(alpha)
    first.save(path, **({"save_all": True, "append_images": rest, **options} if options else {}))


def video(path, frames=ONE, rate=8, tone=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate, width=16, height=16, pix_fmt="rgb24")
        if tone:
            sound = av.AudioFrame.from_ndarray((tone * np.sin(np.arange(800)[None])).astype(np.int16), "s16", "mono")
            sound.sample_rate, track = 8000, container.add_stream("pcm_s16le", 8000, layout="mono")
            container.mux(track.encode(sound))
        for frame in (*(av.VideoFrame.from_ndarray(frame) for frame in frames), None):
            container.mux(stream.encode(frame))


def linked(folder, frames):
    picture(folder.with_name(f"{folder.name}-elsewhere") / "x.png", frames)
    (folder / "sub").symlink_to(folder.with_name(f"{folder.name}-elsewhere"))
    (folder / "loop").symlink_to(folder)


@pytest.fixture
def sides(tmp_path):
    for side in "ab":
        picture(tmp_path / side / "same.png")
    return tmp_path / "a", tmp_path / "b"


# What writes one side, its two values, and the failure.
DIFFERENCES = {
    "video": (lambda to, frames: video(to / "x.mov", frames), ONE, OTHER, "PSNR"),
    "AVIF": (lambda to, frames: picture(to / "x.avif", frames), ONE, OTHER, "PSNR"),
    "linked folder": (linked, ONE, OTHER, "PSNR"),
    "transparency": (lambda to, alpha: picture(to / "x.png", alpha=alpha), 255, 128, "PSNR"),
    "durations": (lambda to, duration: picture(to / "x.png", duration=duration), 100, 200, "durations differ"),
    "frame rate": (lambda to, rate: video(to / "x.mov", rate=rate), 24, 25, "durations differ"),
    "sound": (lambda to, tone: video(to / "x.mov", tone=tone), 1000, 2000, "Sound distance"),
    "unknown kind": (
        lambda to, content: (to / "x.heic").write_bytes(content),
        b"1",
        b"2",
        "cannot score differ: x.heic",
    ),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
@pytest.mark.parametrize("differs", [False, True])
def test_no_difference_passes_silently(sides, kind, differs):
    write, first, second, failure = DIFFERENCES[kind]
    write(sides[0], first)
    write(sides[1], second if differs else first)
    (candidate,) = dqc.compare_folders(*sides, min_psnr=99).candidates
    assert [failure in text for text in candidate.failures] == [True] * differs


def test_a_video_file_is_read_whole(tmp_path):
    video(tmp_path / "x.mov")
    media = Media.read(tmp_path / "x.mov")
    assert (np.array_equal(media.frames, ONE), media.durations) == (True, (125, 125))
    (tmp_path / "x.mov").write_bytes(b"not a video")
    with pytest.raises(dqc.DqcError, match="Cannot read"):
        Media.read(tmp_path / "x.mov")


def test_what_is_not_scored_is_named_and_a_missing_picture_is_an_error(sides):
    (sides[1] / "same.txt").write_text("a prompt")
    report = dqc.compare_folders(*sides)
    assert (report.passed, report.notes[-1]) == (True, "Not scored, in b: same.txt.")
    picture(sides[1] / "more.png")
    with pytest.raises(dqc.DqcError, match="in only one of"):
        dqc.compare_folders(*sides)


@pytest.mark.parametrize(
    "spelling", [unicodedata.normalize("NFD", "café"), os.fsdecode("café".encode("cp1252"))], ids=range(2)
)
def test_names_pair_in_any_form_or_encoding(sides, tmp_path, spelling):
    picture(sides[0] / "café.png")
    picture(sides[1] / f"{spelling}.png")
    report = dqc.compare_folders(*sides, out=tmp_path / "report")
    assert [(sample.prompt, sample.psnr) for sample in report.candidates[0].samples] == [("café", 100), ("same", 100)]


def test_a_phones_jpeg_is_one_picture(tmp_path):
    main = Image.fromarray(ONE[0])
    main.save(tmp_path / "x.jpg", "MPO", save_all=True, append_images=[main.resize((8, 8))])
    assert Media.read(tmp_path / "x.jpg").frames.shape == (1, 16, 16, 3)


def test_a_16_bit_png_keeps_its_tones(tmp_path):
    Image.fromarray(ONE[0, ..., 0].astype(np.uint16) * 257).save(tmp_path / "x.png")
    for pixels in (Media.read(tmp_path / "x.png").frames[0], np.asarray(opened(tmp_path / "x.png"))):
        assert np.array_equal(pixels, ONE[0, ..., :1].repeat(3, -1))
