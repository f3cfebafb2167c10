"""Scores on 8-bit frames, shaped [frames, height, width, 3]. A picture is one frame."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from dqc.errors import DqcError

Frames = NDArray[np.uint8]
# Equal pictures have an infinite PSNR, which JSON cannot hold and no mean survives.
PSNR_CEILING = 100.0
SSIM_WINDOW = 7
# A frame whose every channel varies by no more than this many levels shows nothing.
BLANK_RANGE = 2


def ssim(reference: Frames, candidate: Frames) -> list[float]:
    side = min(reference.shape[1:3])
    if side < 3:
        raise DqcError(f"The pictures are {side} px on one side, too small to score. Use a larger height and width.")
    window = min(SSIM_WINDOW, side - 1 + side % 2)
    return [
        float(structural_similarity(a, b, win_size=window, data_range=255, channel_axis=-1))
        for a, b in zip(reference, candidate, strict=True)
    ]


def psnr(reference: Frames, candidate: Frames) -> list[float]:
    return [
        PSNR_CEILING if np.array_equal(a, b) else min(float(peak_signal_noise_ratio(a, b)), PSNR_CEILING)
        for a, b in zip(reference, candidate, strict=True)
    ]


def flicker(reference: Frames, candidate: Frames) -> float:
    """How much the error changes from one frame to the next, as a share of the pixel range.

    Motion that both videos share cancels, and so does an error that stands still.
    """

    def error(index: int) -> NDArray[np.int16]:
        return candidate[index].astype(np.int16) - reference[index]

    return float(np.mean([np.abs(error(index) - error(index - 1)).mean() for index in range(1, len(reference))]) / 255)


def blank_frames(frames: Frames) -> NDArray[np.bool_]:
    return np.asarray(np.ptp(frames, axis=(1, 2)).max(axis=-1) <= BLANK_RANGE)
