"""Score one pair of outputs."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np
import torch

from dqc.errors import DqcError
from dqc.io.text import StrPath
from dqc.tools.metrics import pixels
from dqc.tools.metrics.backbone import HOW_TO_SUPPLY, find_backbone, parse_network
from dqc.tools.metrics.perceptual import Lpips
from dqc.tools.metrics.pixels import Frames
from dqc.tools.report.schema import FrameScore, Gates, LpipsSetup, PairScore

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    frames: Frames
    is_video: bool = False
    finite: bool = True

    def fault(self, baseline: Output | None = None) -> str | None:
        """A fade to black is no fault, so single frames count only where the baseline shows something."""
        blank = pixels.blank_frames(self.frames)
        if not self.finite:
            return "NaN or Inf"
        if blank.all() or (baseline and (blank & ~pixels.blank_frames(baseline.frames)).any()):
            return "blank"
        return None


@dataclass(frozen=True)
class Scorer:
    lpips: Lpips | None
    # Why there is no LPIPS.
    note: str | None = None

    @classmethod
    def create(
        cls,
        gates: Gates,
        weights: StrPath | None,
        size: int | None,
        device: torch.device,
        download: bool = True,
        network: str | None = None,
    ) -> Scorer:
        network = parse_network(network)
        if backbone := find_backbone(weights, download, network):
            try:
                return cls(Lpips(backbone, size, device, network))
            except DqcError as error:
                if not isinstance(error.__cause__, ImportError) or gates.max_lpips is not None:
                    raise
                note = str(error)
        else:
            note = f"There is no LPIPS, because no weights for its backbone were found. {HOW_TO_SUPPLY}"
        if gates.max_lpips is not None:
            raise DqcError(f"--max-lpips cannot be checked. {note}")
        if network:
            raise DqcError(f"--lpips-network {network} cannot be used. {note}")
        logger.warning(note)
        return cls(None, note)

    @property
    def setup(self) -> LpipsSetup | None:
        return LpipsSetup(network=self.lpips.network, size=self.lpips.size) if self.lpips else None

    def score(self, name: str, baseline: Output, output: Output) -> PairScore:
        a, b = baseline.frames, output.frames
        if a.shape != b.shape:
            sizes = [f"{len(frames)} × {frames.shape[2]}×{frames.shape[1]} px" for frames in (b, a)]
            raise DqcError(f"{name} is {sizes[0]}, but the reference is {sizes[1]}. Make both at one size.")
        lpips = self.lpips(a, b) if self.lpips else None
        ssim, psnr = pixels.ssim(a, b), pixels.psnr(a, b)
        frames = [FrameScore(lpips=lpips[i] if lpips else None, ssim=ssim[i], psnr=psnr[i]) for i in range(len(a))]
        return PairScore(
            lpips=float(np.mean(lpips)) if lpips else None,
            ssim=float(np.mean(ssim)),
            psnr=float(np.mean(psnr)),
            flicker=pixels.flicker(a, b) if baseline.is_video else None,
            frames=frames if len(frames) > 1 else [],
            fault=output.fault(baseline),
        )
