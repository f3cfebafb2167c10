import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from dqc.generation.generator import Generator
from dqc.generation.media import Media
from dqc.generation.sampling import Sampling
from tests.support import pipelines

RGBA = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 4), dtype=np.uint8)


def stored(media):
    return Media.from_parts(list(media.parts()).__getitem__)


@pytest.mark.parametrize("held_bytes", [1, 400, 10**6])
def test_a_pipelines_alpha_rate_and_sound_are_kept_through_the_store(held_bytes, monkeypatch):
    monkeypatch.setattr("dqc.generation.frames.HELD_BYTES", held_bytes)
    sound = torch.rand(1, 2, 50).bfloat16()
    made = Media.of_outputs({"frames": RGBA[None] / 255, "audio": sound}, "A pipeline", 25, 8000)
    media = stored(made)
    assert np.array_equal(media.frames, RGBA[..., :3])
    assert np.array_equal(media.alpha, RGBA[..., 3])
    assert np.array_equal(media.sound[0].samples, sound[0].float())
    assert (media.is_video, media.finite, media.rate, media.sound[0].rate) == (True, True, 25, 8000)


def test_a_grey_picture_with_nan_is_neither_finite_nor_video():
    media = stored(Media.of_outputs({"images": np.full((2, 4, 4, 1), np.nan)}, "", 25, 0))
    assert media.frames.shape == (2, 4, 4, 3)
    assert (media.finite, media.is_video, media.alpha, media.rate, media.sound) == (False, False, None, None, ())


def test_sound_alone_is_an_output_and_its_nan_counts():
    media = stored(Media.of_outputs({"audios": np.array([[0.5, np.nan]])}, "", None, 8000))
    assert (len(media.frames), media.finite, media.sound[0].samples.tolist()) == (0, False, [[0.5, 0]])
    assert Media.of_outputs({"audio": np.int16([[-16384]])}, "", None, 8000).sound[0].samples.tolist() == [[-0.5]]


@pytest.mark.parametrize(("channels", "pixel"), [(3, (9, 8, 7)), (4, (9, 8, 7, 100))])
def test_an_input_picture_keeps_its_alpha_for_a_model_that_takes_it(channels, pixel, tmp_path):
    Image.new("RGBA", (8, 8), (9, 8, 7, 100)).save(tmp_path / "a.png")
    vae = diffusers.AutoencoderKL(in_channels=channels, block_out_channels=(2,), norm_num_groups=1)
    pipe = diffusers.FluxImg2ImgPipeline(None, vae, None, None, None, None, None)
    options = {"seeds": 1, "steps": 1, "scheduler": None, "arguments": {"image": tmp_path / "a.png"}}
    sampling = Sampling.of_live(pipe, prompts=["a", {"prompt": "b", "image": tmp_path / "a.png"}], **options)
    assert [sampling.call_arguments(sample)["image"].getpixel((0, 0)) for sample in sampling.samples] == [pixel] * 2


def test_a_files_alpha_rate_and_stereo_sound_are_read(tmp_path):
    interleaved = np.arange(1600, dtype=np.int16)[None]
    with av.open(str(tmp_path / "clip.mov"), "w") as container:
        stream = container.add_stream("png", 8, width=8, height=8, pix_fmt="rgba")
        track = container.add_stream("pcm_s16le", 8000, layout="stereo")
        sound = av.AudioFrame.from_ndarray(interleaved, "s16", "stereo")
        sound.sample_rate = 8000
        container.mux(track.encode(sound))
        for frame in (*(av.VideoFrame.from_ndarray(frame, "rgba") for frame in RGBA), None):
            container.mux(stream.encode(frame))
    media = Media.read(tmp_path / "clip.mov")
    assert np.array_equal(media.alpha, RGBA[..., 3])
    assert np.array_equal(media.sound[0].samples, interleaved.reshape(-1, 2).T / 32768)
    assert (media.rate, media.sound[0].rate) == (8, 8000)


@pytest.mark.slow
def test_a_real_pipeline_gives_its_sound_and_both_rates():
    pipe = pipelines.video_with_sound()
    arguments = {"height": 32, "width": 32, "num_frames": 5, "max_sequence_length": 16, "frame_rate": 20}
    sampling = Sampling.of_live(pipe, prompts=["a"], seeds=1, steps=2, scheduler=None, arguments=arguments)
    media = Generator(pipe, sampling, torch.device("cpu"), torch.float32).generate(sampling.samples[0]).media
    assert (media.rate, media.sound[0].rate) == (20, pipe.vocoder.config.output_sampling_rate)
    assert media.sound[0].samples.any()
