"""Log-mel spectrograms, from transformers, and loudness, from pyloudnorm."""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Iterator
from functools import cache

import numpy as np
import pyloudnorm
from scipy.signal import resample_poly
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from dqc.generation.media import Media, Track

BANDS, HIGHEST_HZ = 64, 16_000
WINDOW_SECONDS = 0.04
# A long track is scored piece by piece, so that neither memory nor a good stretch grows with it.
PIECE_SECONDS = 5
# A band that is this far below the reference's whole power is masked by it, and counts as empty.
RANGE_DB = 60
LOWEST_DB = -140
# BS.1770's own block, and the level below which it measures nothing.
BLOCK_SECONDS, LOWEST_LUFS = 0.4, -70.0
METERED_SECONDS = 10


def paired_tracks(reference: Media, candidate: Media) -> Iterator[tuple[Track, Track]]:
    """At the reference's rate and shape. What the candidate lacks is silence."""
    for number, expected in enumerate(reference.sound):
        actual = (
            candidate.sound[number] if number < len(candidate.sound) else Track(np.zeros((0, 0), "f"), expected.rate)
        )
        samples = actual.samples
        if actual.rate != expected.rate:
            samples = resample_poly(samples, expected.rate, actual.rate, axis=1)
        if samples.shape != expected.samples.shape:
            samples = samples[: len(expected.samples), : expected.samples.shape[1]]
            samples = np.pad(samples, [(0, gap) for gap in np.subtract(expected.samples.shape, samples.shape)])
        yield expected, Track(samples, expected.rate)


def log_mel_distances(expected: Track, actual: Track) -> Iterator[float]:
    """Over the cells in which either can be heard, so that pauses and empty bands do not thin an error out."""
    power = max(float(channel.var()) for channel in expected.samples)
    floor = max(10 * math.log10(power) - RANGE_DB, LOWEST_DB) if power else LOWEST_DB
    for channels in zip(expected.samples, actual.samples, strict=True):
        for pieces in zip(*(log_mel_pieces(channel, expected.rate) for channel in channels), strict=True):
            a, b = (np.maximum(piece, floor) for piece in pieces)
            is_heard = (pieces[0] > floor) | (pieces[1] > floor)
            yield float(np.sqrt(np.square(a - b).sum() / max(is_heard.sum(), 1)))


def log_mel_pieces(channel: np.ndarray, rate: int) -> Iterator[np.ndarray]:
    """Each is [bands, time], in dB below full scale. The bands' powers add up to the signal's."""
    window, filters = _window_and_filters(rate)
    for piece in np.array_split(channel, math.ceil(len(channel) / (PIECE_SECONDS * rate))):
        power = spectrogram(
            piece, window, len(window), len(window) // 4, power=2.0, mel_filters=filters, mel_floor=1e-20
        )
        yield 10 * np.log10(power)


def loudness(track: Track) -> float:
    """In LUFS. The meter holds several FP64 copies, so a long track's is the mean power of its stretches."""
    stretches = np.array_split(track.samples, math.ceil(track.seconds / METERED_SECONDS), axis=1)
    powers = [10 ** (_metered(Track(stretch, track.rate)) / 10) for stretch in stretches]
    return 10 * math.log10(statistics.fmean(powers))


def _metered(track: Track) -> float:
    """A track shorter than one block is repeated, and a batch of tracks is mixed down to five channels."""
    samples = track.samples
    if len(samples) > 5:
        samples = np.stack([samples[place::5].sum(axis=0) for place in range(5)])
    if track.seconds <= BLOCK_SECONDS:
        samples = np.tile(samples, int(BLOCK_SECONDS / track.seconds) + 2)
    return max(float(pyloudnorm.Meter(track.rate).integrated_loudness(samples.T)), LOWEST_LUFS)


@cache
def _window_and_filters(rate: int) -> tuple[np.ndarray, np.ndarray]:
    window = window_function(1 << max(math.ceil(math.log2(WINDOW_SECONDS * rate)), 6), "hann")
    with warnings.catch_warnings(action="ignore"):  # At a low rate, some bands are empty.
        filters = mel_filter_bank(len(window) // 2 + 1, BANDS, 20, min(rate / 2, HIGHEST_HZ), rate)
    return window, filters * 2 / (len(window) * np.square(window).sum())
