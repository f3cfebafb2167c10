"""The metrics that need nothing but the 8-bit frames."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from dqc.errors import DqcError
from dqc.tools.metrics.base import Metric

if TYPE_CHECKING:
    from dqc.generation.media import Media

SSIM_WINDOW = 7


class Ssim(Metric):
    name, title = "ssim", "SSIM"
    ideal, worst = 1, -1
    tolerance = 1e-5
    is_by_frame = True

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        from skimage.metrics import structural_similarity

        side = min(reference.frames.shape[1:3])
        if side < 3:
            raise DqcError(
                f"The pictures are {side} px on one side, too small to score. Use a larger height and width."
            )
        window = min(SSIM_WINDOW, side - 1 + side % 2)
        pairs = zip(reference.frames, candidate.frames, strict=True)
        return [structural_similarity(a, b, win_size=window, data_range=255, channel_axis=-1) for a, b in pairs]


class Psnr(Metric):
    name, title, unit = "psnr", "PSNR", " dB"
    # Equal pictures have an infinite PSNR, which JSON cannot hold and no mean survives.
    ideal, worst = 100, 0
    tolerance = 30
    decimals = 1
    is_by_frame = True

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        from skimage.metrics import peak_signal_noise_ratio

        pairs = zip(reference.frames, candidate.frames, strict=True)
        return [self.ideal if (a == b).all() else min(peak_signal_noise_ratio(a, b), self.ideal) for a, b in pairs]


class Flicker(Metric):
    """How much the error changes from one frame to the next, as a share of the pixel range.

    Motion that both videos share cancels, and so does an error that stands still.
    """

    name, title = "flicker", "Flicker"
    ideal, worst = 0, 1
    has_gate = False

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        if not reference.is_video:
            return []
        errors = (b.astype("int16") - a for a, b in zip(reference.frames, candidate.frames, strict=True))
        return [abs(after - before).mean() / 255 for before, after in pairwise(errors)]


class Alpha(Metric):
    """The mean change of opacity. The gates hold it through the other scores, which are over a checkerboard."""

    name, title = "alpha", "Alpha"
    ideal, worst = 0, 1
    has_gate = False

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        if reference.alpha is None and candidate.alpha is None:
            return []
        pairs = zip(reference.alpha_frames(), candidate.alpha_frames(), strict=True)
        return [abs(b.astype("int16") - a).mean() / 255 for a, b in pairs]
