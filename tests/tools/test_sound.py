"""Every output counts: sound and alpha, in scores, gates and tuning."""

import copy
import tracemalloc

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import signal

import dqc
from dqc.generation.calls import Recording
from dqc.generation.frames import Reel
from dqc.generation.media import Media, Track
from dqc.io.cache import Cache
from dqc.tools.metrics.acoustics import loudness
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.report.exhibits import exhibit
from dqc.tools.runs.store import Facts, Record
from dqc.tools.tune import search, sensitivity
from tests.support import pipelines
from tests.support.cli import dqc_command
from tests.support.sounds import RATE, music, sound_pipeline, speech, write_clip

pytestmark = pytest.mark.usefixtures("without_lpips")
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), dtype=np.uint8)
NO_FRAMES = np.empty((0, 0, 0, 3), np.uint8)


@pytest.fixture
def scorer():
    return Scorer.create(Gates(), MetricOptions(), torch.device("cpu"))


def heard(wave):
    return Media(NO_FRAMES, sound=(Track(np.atleast_2d(wave).astype(np.float32), RATE),))


def with_noise(wave, snr_db):
    return wave + np.random.default_rng(1).normal(0, wave.std() * 10 ** (-snr_db / 20), len(wave))


def low_passed(wave, hz):
    return signal.sosfiltfilt(signal.butter(4, hz, fs=RATE, output="sos"), wave)


def with_dropout(wave, seconds):
    time = np.arange(len(wave)) / RATE
    return np.where((time > 1.05) & (time < 1.05 + seconds), 0, wave)


# From what can hardly be heard, which must pass the default gate, to what nobody would miss, which must not.
DAMAGE = {
    "noise": (with_noise, (60, 40, 30, 20)),
    "gain": (np.multiply, (0.95, 0.8, 0.5)),
    "low-pass": (low_passed, (11_500, 8000, 4000, 2000)),
    "dropout": (with_dropout, (0.002, 0.05, 0.2, 0.5)),
}


@pytest.mark.parametrize("source", [speech, music])
@pytest.mark.parametrize("kind", DAMAGE)
def test_the_score_ranks_real_damage(scorer, source, kind):
    wave, (harm, amounts) = source(), DAMAGE[kind]
    scores = [scorer.score("", heard(wave), heard(harm(wave, amount))).sound_db for amount in amounts]
    assert scores == sorted(set(scores))
    assert 0 < scores[0] < 3 < scores[-1]


def test_the_scores_follow_their_definitions_and_ignore_phase(scorer):
    hiss = np.random.default_rng(0).normal(0, 0.1, RATE)
    halved, inverted = (scorer.score("", heard(hiss), heard(hiss * gain)) for gain in (0.5, -1))
    assert (halved.sound_db, halved.loudness_db) == pytest.approx([20 * np.log10(2)] * 2, abs=0.01)
    assert (inverted.sound_db, inverted.loudness_db, inverted.psnr) == (0, 0, None)
    # BS.1770's own calibration: a full-scale sine at 997 Hz in one channel.
    sine = np.sin(2 * np.pi * 997 * np.arange(48_000) / 48_000)[None].astype(np.float32)
    assert loudness(Track(sine, 48_000)) == pytest.approx(-3.01, abs=0.1)


def test_a_long_tracks_loudness_takes_no_more_memory_than_a_short_ones():
    def measured(seconds):
        track = Track(np.tile(music(5), (2, seconds // 5)).astype(np.float32), RATE)
        tracemalloc.start()
        try:
            return loudness(track), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (short, short_peak), (long, long_peak) = measured(10), measured(100)
    assert long == pytest.approx(short, abs=0.01)
    assert long_peak < 1.1 * short_peak


def test_a_good_channel_or_a_long_good_stretch_hides_nothing(scorer):
    wave = np.tile(music(5), (2, 4))
    harmed = wave * 1.01
    harmed[1, : 5 * RATE] /= 2
    assert scorer.score("", heard(wave), heard(harmed)).sound_db > 5


TUNE = music(1)
HARM = {
    "none": (TUNE, None),
    "half the loudness": (TUNE / 2, "mean Sound distance"),
    "silence": (TUNE * 0, "missing or silent"),
    "a constant": (TUNE * 0 + 0.3, "missing or silent"),
    "no track": (None, "missing or silent"),
    "NaN": (np.where(np.arange(RATE) == 9, np.nan, TUNE), "NaN or Inf"),
    "cut short": (TUNE[: RATE // 2], "another length"),
    "stereo": (np.stack([TUNE, TUNE]), "other channels"),
}


@pytest.fixture
def sides(tmp_path):
    for side in "ab":
        (tmp_path / side).mkdir()
    return tmp_path / "a", tmp_path / "b"


@pytest.mark.parametrize("harm", HARM)
def test_a_gate_on_the_pictures_holds_the_sound_too(sides, tmp_path, harm):
    wave, failure = HARM[harm]
    write_clip(sides[0] / "x.mov", TUNE, FRAMES)
    write_clip(sides[1] / "x.mov", wave, FRAMES)
    report = dqc.compare_folders(*sides, min_psnr=60, out=tmp_path / "out" if harm == "no track" else None)
    assert report.gates.max_sound_db == 3
    assert "default limit of 3 dB" in report.notes[-1]
    assert report.passed == (failure is None)
    assert failure is None or failure in report.candidates[0].failures[0]
    assert dqc.compare_folders(*sides).passed == (harm in ("none", "half the loudness"))


def test_the_flag_gates_sound_files_at_any_rate_beside_pictures(sides, tmp_path):
    for side in sides:
        Image.fromarray(FRAMES[0]).save(side / "x.png")
    write_clip(sides[0] / "x.wav", TUNE)
    write_clip(sides[1] / "x.wav", signal.resample_poly(TUNE, 2, 1) / 2, rate=2 * RATE)
    command = "compare", *sides, sides[0], "-o", tmp_path / "out", "--max-sound-db"
    assert [dqc_command(*command, limit).exit_code for limit in (5, 7)] == [1, 0]
    assert dqc.Report.load(tmp_path / "out").candidates[0].loudness_db.mean == pytest.approx(6.02, abs=0.05)


def test_alpha_is_scored_and_unseen_colours_are_not(scorer):
    alpha = np.tile(np.uint8([0, 255]).repeat(8), (1, 16, 1))
    cutout, hidden = Media(FRAMES[:1], alpha), Media(FRAMES[:1] * (alpha[..., None] > 0), alpha)
    assert scorer.score("", cutout, hidden).psnr == 100
    opaque = scorer.score("", cutout, Media(FRAMES[:1]))
    assert (opaque.alpha, opaque.fault) == (0.5, None)
    assert opaque.psnr < 10
    assert scorer.score("", cutout, Media(FRAMES[:1], alpha * 0)).fault == "blank"
    assert scorer.score("", cutout, Media(FRAMES[:1] * 0, alpha)).fault is None


def test_memory_is_flat_from_the_store_to_the_mp4(scorer, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.generation.frames.HELD_BYTES", 100_000)
    frame = np.random.default_rng(0).random((8, 8, 4), np.float32).repeat(16, 0).repeat(16, 1)
    cheap = Scorer([metric for metric in scorer.metrics if metric.name != "ssim"], [])

    def peak(count):
        tracemalloc.start()
        made = Media.of_outputs({"frames": np.broadcast_to(frame, (1, count, 128, 128, 4))}, "", 24, None)
        (record := Record(Cache(tmp_path), count)).write(made, Facts.model_construct(), [])
        media = record.output()
        assert isinstance(media.frames, Reel)
        exhibit(cheap.score("", media, media), ("a", "b"), (media, media), None, None)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(4)
    assert peak(60) - peak(6) < 0.1 * 54 * frame.size


def test_the_ranking_counts_each_output_against_its_own_size():
    class TwoOutputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.video = torch.nn.Linear(64, 64)
            self.sound = copy.deepcopy(self.video)

        def forward(self, x):
            return self.video(x), self.sound(x) / 1000

    dqc.quantize(twin := copy.deepcopy(dense := TwoOutputs()), "fp8")
    with Recording() as recording:
        found = sensitivity.measure("", dense, twin, [recording.add((torch.randn(8, 64),), {})] * 100, 0)
    assert found["sound"] == pytest.approx(found["video"], rel=0.5)


@pytest.mark.slow
def test_a_mute_candidate_fails_and_the_clips_keep_their_rate_and_sound(tmp_path):
    mute = pipelines.video_with_sound()
    for weight in mute.vocoder.parameters():
        weight.zero_()
    arguments = {"height": 32, "width": 32, "num_frames": 3, "max_sequence_length": 16, "frame_rate": 20}
    options = {"steps": 1, "probes": 0, "arguments": arguments, "out": tmp_path}
    (candidate,) = dqc.compare(pipelines.video_with_sound(), {"mute": mute}, ["a"], **options).candidates
    assert (candidate.psnr.mean, candidate.failures) == (100, ["1 of 1 outputs: silent"])
    with av.open(tmp_path / candidate.samples[0].reference_clip) as clip:
        assert (clip.streams.video[0].average_rate, clip.streams.video[0].frames) == (20, 3)
        assert len(clip.streams.audio) == 1


@pytest.mark.slow
def test_a_model_that_makes_only_sound_is_compared_and_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 4)
    monkeypatch.setattr(search, "MOST_RECIPES", 4)
    model, options = sound_pipeline(), {"steps": 2, "arguments": {"audio_duration_s": 0.25}}
    report = dqc.compare(model, ["none", "int8", "mxfp4"], ["a", "b"], probes=1, out=tmp_path / "report", **options)
    none, int8, mxfp4 = (candidate.sound_db.mean for candidate in report.candidates)
    assert 0 == none < int8 < mxfp4 < report.reference.against_other_seed.sound_db.mean
    budget = mxfp4 / 3
    tuning = dqc.tune(model, "mxfp4", ["a", "b"], max_sound_db=budget, out=tmp_path / "r.yaml", **options)
    assert tuning.confirmed.sound_db.mean <= budget < tuning.base.sound_db.mean
    assert "data:video/mp4" in (tmp_path / "r.report.html").read_text()
    with pytest.raises(dqc.DqcError, match="Leave --min-psnr out"):
        dqc.tune(model, "int8", ["a"], min_psnr=30, **options)
