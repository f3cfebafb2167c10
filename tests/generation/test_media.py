import av
import numpy as np
import pytest
import torch

from dqc.generation.generator import Generator
from dqc.generation.media import Media
from dqc.generation.sampling import Sampling
from tests.support import pipelines

RGBA = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 4), dtype=np.uint8)


def test_a_pipelines_alpha_rate_and_sound_are_kept_through_the_store():
    sound = torch.rand(1, 2, 50).bfloat16()
    made = Media.of_outputs({"frames": RGBA[None] / 255, "audio": sound}, "A pipeline", 25, 8000)
    media = Media.from_bytes(made.to_bytes())
    assert np.array_equal(media.frames, RGBA[..., :3])
    assert np.array_equal(media.alpha, RGBA[..., 3])
    assert np.array_equal(media.sound[0].samples, sound[0].float())
    assert (media.is_video, media.finite, media.rate, media.sound[0].rate) == (True, True, 25, 8000)


def test_a_grey_picture_with_nan_is_neither_finite_nor_video():
    media = Media.from_bytes(Media.of_outputs({"images": np.full((2, 4, 4, 1), np.nan)}, "", 25, 0).to_bytes())
    assert media.frames.shape == (2, 4, 4, 3)
    assert (media.finite, media.is_video, media.alpha, media.rate, media.sound) == (False, False, None, None, ())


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
