"""`dqc generate`, against diffusers' own call and other readers of the files."""

import json
import shutil
from contextlib import contextmanager

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

import dqc
from dqc.generation.media import Media, Track
from dqc.generation.saving import FORMATS, Medium, save
from dqc.io import progress
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX
from dqc.tools.generate.outputs import Outputs
from tests.support import pipelines, sounds, whole_pipelines
from tests.support.cli import ONE_STEP_FLAGS, TOY_FLAGS, dqc_command
from tests.support.loras import write_lora
from tests.support.single_files import maker_state, write
from tests.test_whole_pipelines import SIZES

PROMPT = "a red striped circle at the top left on sand"
# Without BF16 instructions, dqc rounds FP32 products, which diffusers does not.
FP32 = ("--dtype", "float32")


def generated(*arguments):
    result = dqc_command("generate", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["files"]


def note_of(path):
    if FORMATS[path.suffix].medium is Medium.PICTURE:
        with Image.open(path) as picture:
            return picture.info.get("dqc") or picture.getexif()[ExifTags.Base.ImageDescription]
    with av.open(str(path)) as container:
        return {key.lower(): value for key, value in container.metadata.items()}["comment"]


def pixels_of(path):
    with Image.open(path) as picture:
        return np.array(picture)


def called(pipe, seed, *arguments, **keywords):
    pipe.set_progress_bar_config(disable=True)
    return pipe(*arguments, generator=torch.Generator().manual_seed(seed), **keywords)


def test_a_seed_gives_the_picture_that_diffusers_gives(tmp_path):
    shown = []

    @contextmanager
    def watcher(description, total):
        yield lambda amount: shown.append((description, amount / total))

    with progress.watched_by(watcher):
        generated(TOY_FLUX, "--prompt", PROMPT, "--seed", 7, *TOY_FLAGS, *FP32, "-o", tmp_path / "new/a.png")
    pipe = diffusers.FluxPipeline.from_pretrained(TOY_FLUX, torch_dtype=torch.float32)
    expected = called(pipe, 7, PROMPT, num_inference_steps=2, **TOY_ARGUMENTS).images[0]
    assert np.array_equal(pixels_of(tmp_path / "new/a.png"), expected)
    assert [share for description, share in shown if description == "Generating"] == [0.5, 0.5]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["a.png"]


@pytest.mark.slow
def test_a_prompt_file_with_a_recipe_a_lora_and_a_single_file(tmp_path):
    original = dqc.load(TOY_FLUX)
    file, lora = write(tmp_path / "toy.safetensors", maker_state(original.transformer)), write_lora(tmp_path, 0)
    (tmp_path / "prompts.csv").write_text(f"prompt,seed\n{PROMPT},0\n/imagine a café,\n", encoding="utf-8")
    flags = "-m", "int8", "--lora", f"{lora}:0.5", "--prompts", tmp_path / "prompts.csv", "--seed", 5, "--seeds", 2
    files = generated(file, "--config", TOY_FLUX, *flags, *ONE_STEP_FLAGS, *FP32, "-o", tmp_path / "out.png")
    assert [(file["path"][-9:], file["seed"]) for file in files] == [
        (f"out-{number}.png", seed) for number, seed in enumerate((0, 5, 1, 6), 1)
    ]
    pipe = dqc.load(TOY_FLUX, "int8", dtype="float32", lora={lora: 0.5})
    expected = called(pipe, 1, PROMPT, num_inference_steps=1, **TOY_ARGUMENTS).images[0]
    assert np.array_equal(pixels_of(tmp_path / "out-3.png"), expected)
    settings = json.loads(note := note_of(tmp_path / "out-4.png"))
    assert (settings["prompt"], settings["seed"], settings["steps"]) == ("/imagine a café", 6, 1)
    assert (settings["model"], settings["config"]) == ("toy.safetensors", "toy_flux")
    assert (settings["recipe"], settings["loras"][0]["scale"]) == ({"method": "int8"}, 0.5)
    assert tmp_path.name not in note
    assert "tools" not in note


@pytest.mark.slow
def test_an_input_picture_is_used_and_named_without_its_folder(tmp_path):
    (pipe := pipelines.image_to_image()).to(torch.float32).save_pretrained(tmp_path / "model")
    (picture := Image.radial_gradient("L").resize((64, 64)).convert("RGB")).save(tmp_path / "input.png")
    flags = "--prompt", PROMPT, "--image", tmp_path / "input.png", *TOY_FLAGS
    generated(tmp_path / "model", *flags, "-o", tmp_path / "a.webp")
    expected = called(pipe, 0, PROMPT, image=picture, num_inference_steps=2, **TOY_ARGUMENTS).images[0]
    assert np.array_equal(pixels_of(tmp_path / "a.webp"), expected)
    assert json.loads(note_of(tmp_path / "a.webp"))["arguments"]["image"] == "input.png"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(diffusers, "LTX2Pipeline"), reason="needs LTX-2")
def test_a_clip_keeps_its_frames_its_rate_and_its_sound(tmp_path):
    (pipe := whole_pipelines.ltx_2()).save_pretrained(tmp_path / "model")
    arguments = {"height": 32, "width": 32, "num_frames": 5, "max_sequence_length": 16, "frame_rate": 12}
    flags = ["--prompt", "a fox", "--steps", 2, *(f"--arg={name}={value}" for name, value in arguments.items())]
    generated(tmp_path / "model", *flags, "-o", tmp_path / "a.mkv")
    expected = called(pipe, 0, "a fox", num_inference_steps=2, output_type="np", **arguments)
    clip = Media.read(tmp_path / "a.mkv")
    assert np.array_equal(clip.frames, (expected.frames[0] * 255).round())
    assert np.array_equal(clip.sound[0].samples, expected.audio[0])
    assert clip.rate == pytest.approx(12, rel=0.01)
    assert "makes a clip" in dqc_command("generate", tmp_path / "model", *flags, "-o", tmp_path / "a.png").stderr


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(diffusers, "LongCatAudioDiTPipeline"), reason="needs LongCat-AudioDiT")
def test_sound_alone(tmp_path):
    (pipe := sounds.sound_pipeline()).save_pretrained(tmp_path / "model")
    flags = "--prompt", "rain", "--steps", 2, "--arg", "audio_duration_s=0.1"
    generated(tmp_path / "model", *flags, "-o", tmp_path / "a.wav")
    expected = called(pipe, 0, "rain", num_inference_steps=2, audio_duration_s=0.1).audios[0]
    assert np.array_equal(Media.read(tmp_path / "a.wav").sound[0].samples, expected.clip(-1, 1))
    assert "makes sound" in dqc_command("generate", tmp_path / "model", *flags, "-o", tmp_path / "a.mp4").stderr


@pytest.mark.sweep
@pytest.mark.parametrize("family", SIZES)
@whole_pipelines.small_h3_allowed()
def test_every_family(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    editor = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit"
    monkeypatch.setattr(f"{editor}.calculate_dimensions", lambda area, ratio: (32, 32, None))
    monkeypatch.setattr("diffusers.modular_pipelines.wan.encoders.basic_clean", str.strip)
    Image.radial_gradient("L").convert("RGB").save("input.png")
    getattr(whole_pipelines, family)().save_pretrained("model")
    out = tmp_path / ("a.jpg" if "image" in family else "a.mp4")
    rate = ("--fps", 24) if family.startswith("wan") else ()
    generated("model", *SIZES[family], *rate, "--prompt", "a fox", "--steps", 3, "--vram", "8GB", "-o", out)
    media = Media.read(out)
    assert media.frames.shape[1] == SIZES[family][1]
    assert media.rate == (None if "image" in family else pytest.approx(24))
    assert len(media.sound) == family.startswith(("h3", "ltx"))


def made_up(medium, has_alpha=False, side=16):
    ramps = np.linspace(0, 1, side)[:, None, None] * np.ones((side, 1)) * [250, 120, 30]
    frames = np.stack([ramps.astype(np.uint8)] * {Medium.PICTURE: 1, Medium.CLIP: 6, Medium.SOUND: 1}[medium])
    frames = frames[:0] if medium is Medium.SOUND else frames
    tones = np.sin(np.arange(4000) * [[0.1], [0.2]], dtype=np.float32) / 2
    sound = () if medium is Medium.PICTURE else (Track(tones, 16_000),)
    is_video = medium is Medium.CLIP
    return Media(frames, frames[..., 1] if has_alpha else None, is_video, (1000 / 24,) * 6 * is_video, sound)


@pytest.mark.parametrize(("suffix", "side"), [*((suffix, 16) for suffix in FORMATS), (".mp4", 15)])
def test_each_format_gives_back_what_it_was_given(suffix, side, tmp_path):
    file_format, note = FORMATS[suffix], json.dumps({"prompt": 'a "café"; =\n' * 500})
    media = made_up(file_format.medium, file_format.keeps_alpha, side)
    save(media, path := tmp_path / f"a:b{suffix}", note)
    read = Media.read(path)
    assert note_of(path) == note
    assert len(read.frames) == len(media.frames)
    if file_format.keeps_alpha:
        assert np.array_equal(read.frames, media.frames)
        assert np.array_equal(read.alpha, media.alpha)
    elif len(media.frames):
        assert np.abs(read.frames.astype(int) - media.frames).mean() < 4
    if media.is_video:
        assert read.rate == pytest.approx(24, rel=0.01)
    for track, original in zip(read.sound, media.sound, strict=True):
        step = track.rate // original.rate
        assert np.abs(track.samples[:, ::step][:, 200:3800] - original.samples[:, 200:3800]).mean() < 0.01


def test_a_result_that_outgrows_its_name_is_kept_and_replaces_nothing(tmp_path, caplog):
    picture = made_up(Medium.PICTURE, has_alpha=True)
    layers = Media(np.concatenate([picture.frames] * 2), np.concatenate([picture.alpha] * 2))
    (tmp_path / "a.png").write_text("mine")
    paths = list(Outputs(tmp_path / "a.jpg", force=True).write(layers, tmp_path / "a.jpg", "{}"))
    assert [path.name for path in paths] == ["a (2).png", "a.2.png"]
    assert np.array_equal(Media.read(paths[1]).alpha, picture.alpha)
    assert (tmp_path / "a.png").read_text() == "mine"
    assert "transparency" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-o", "a"), "no name for an output"),
        (("-o", "folder.png"), "no name for an output"),
        (("-o", "a" * 300 + ".png"), "Shorten it"),
        (("-o", "a.mp4"), "makes a picture"),
        (("-o", "mine-2.png"), "--force"),
        (("-o", "mine.png", "--seeds", 3), "mine-2.png exists"),
        (("-o", "mine-2.png/a.png"), "Cannot write in"),
        (("-o", "a.png", "--seed", -1), "seed must be"),
        (("-o", "a.png", "--vram", "1GB", "-m", "fp8"), "--vram chooses"),
        (("-o", "a.png", "--fps", 0), "--fps must be"),
        (("-o", "a.png", "--arg", "num_images_per_prompt=2"), "--seeds 2"),
        (("-o", "a.jpg", "--prompt", "é" * 15_000), "too long for a JPEG"),
    ],
)
def test_bad_input_is_refused_before_any_loading(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dqc.tools.generate.run.ready_to_stream", None)
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "mine-2.png").write_text("mine")
    result = dqc_command("generate", TOY_FLUX, "--prompt", PROMPT, *flags)
    assert result.exit_code == 2
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.png", "mine-2.png"]
    assert (tmp_path / "mine-2.png").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(("component", "layer"), [("transformer", "x_embedder"), ("vae", "decoder.conv_in")])
def test_nan_is_an_error_and_replaces_no_file(component, layer, tmp_path):
    """The weights are finite, and their products are not."""
    model = shutil.copytree(TOY_FLUX, tmp_path / "model")
    state = load_file(file := next((model / component).glob("*.safetensors")))
    write(tmp_path / "huge", state | {f"{layer}.weight": state[f"{layer}.weight"].sign() * 3e38}).replace(file)
    (out := tmp_path / "a.png").write_text("mine")
    result = dqc_command("generate", model, "--prompt", PROMPT, *ONE_STEP_FLAGS, *FP32, "-o", out, "--force")
    assert result.exit_code == 3
    assert "NaN" in result.stderr
    assert out.read_text() == "mine"
