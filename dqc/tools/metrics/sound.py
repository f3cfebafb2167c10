"""The metrics of sound. Neither hears phase, so the same sound from another waveform scores as close."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dqc.tools.metrics.base import Metric

if TYPE_CHECKING:
    from dqc.generation.media import Media


class SoundDistance(Metric):
    """The root mean square difference of the log-mel spectrograms, in the worst channel and few seconds."""

    name, title, unit = "sound_db", "Sound distance", " dB"
    ideal, worst = 0, 100
    tolerance = 1e-3
    decimals = 2
    is_of_sound = True
    # Half the amplitude scores nearly 6.
    default_limit = 3

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        from dqc.tools.metrics.acoustics import log_mel_distances, paired_tracks

        return [max(distance for pair in paired_tracks(reference, candidate) for distance in log_mel_distances(*pair))]


class Loudness(Metric):
    """How far the integrated loudness of ITU-R BS.1770 moved, either way."""

    name, title, unit = "loudness_db", "Loudness change", " dB"
    ideal, worst = 0, 100
    decimals = 2
    is_of_sound = True

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        from dqc.tools.metrics.acoustics import loudness, paired_tracks

        return [abs(loudness(actual) - loudness(expected)) for expected, actual in paired_tracks(reference, candidate)]
