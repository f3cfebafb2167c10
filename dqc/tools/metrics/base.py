"""What dqc asks of a metric. `dqc --help` reads them all, so each imports its libraries only as it measures."""
# ruff: noqa: RUF009

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from dqc.errors import DqcError
from dqc.io.text import StrPath
from dqc.io.words import Network
from dqc.tools.keywords import Options, option

if TYPE_CHECKING:
    import torch

    from dqc.generation.media import Media


class Unavailable(DqcError):
    """A metric cannot be measured on this machine. The others still are, unless this one has a gate."""


@dataclass(frozen=True)
class MetricOptions(Options):
    heading = "Scores and gates"

    lpips_weights: StrPath | None = option(None, Path, "torchvision's AlexNet or VGG-16: a file or a folder.", "PATH")
    lpips_size: int | None = option(None, int, "Resize first; others publish at 256.", "PX")
    lpips_network: str | None = option(None, str, "Default: alex, if it can be had.", Network.choices())


class Metric(ABC):
    # Its field in reports. Its gate is max_<name> or min_<name>.
    name: ClassVar[str]
    title: ClassVar[str]
    # The score of equal outputs, and the other end of the range that a gate may name.
    ideal: ClassVar[float]
    worst: ClassVar[float]
    # Outputs that score this close to `ideal` differ by the rounding of a few values, and count as equal.
    tolerance: ClassVar[float] = 0
    unit: ClassVar[str] = ""
    decimals: ClassVar[int] = 4
    is_by_frame: ClassVar[bool] = False
    has_gate: ClassVar[bool] = True
    # Otherwise it is of the pictures. It is measured only where the reference has that output.
    is_of_sound: ClassVar[bool] = False
    # It applies where another output has a gate, and its own has none.
    default_limit: ClassVar[float | None] = None
    # What a reader must know of how it was measured.
    setup: Any = None

    @abstractmethod
    def measure(self, reference: Media, candidate: Media) -> list[float]:
        """One score for each frame if `is_by_frame`, and none where it does not apply. See `of_pair`."""

    def of_pair(self, scores: Sequence[float]) -> float | None:
        return fmean(self.differing(scores)) if scores else None

    def prepared(self, options: MetricOptions, device: torch.device, may_download: bool) -> Metric:
        """Itself, ready to measure. It may raise `Unavailable`."""
        return self

    @property
    def is_distance(self) -> bool:
        """Whether lower is closer."""
        return self.ideal < self.worst

    @property
    def gate(self) -> str:
        return f"{'max' if self.is_distance else 'min'}_{self.name}"

    @property
    def flag(self) -> str:
        return "--" + self.gate.replace("_", "-")

    def badness(self, score: float) -> float:
        return score if self.is_distance else -score

    def is_past(self, score: float, limit: float) -> bool:
        return not self.badness(score) <= self.badness(limit)

    def differing(self, scores: Sequence[float]) -> Sequence[float]:
        """Without those of equal outputs, which would hide the others in a mean; or all, if all are equal."""
        clearly = [score for score in scores if not abs(score - self.ideal) <= self.tolerance]
        return clearly or [score for score in scores if score != self.ideal] or scores

    def text(self, score: float) -> str:
        return f"{score:.{self.decimals}f}"
