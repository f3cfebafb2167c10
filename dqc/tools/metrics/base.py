"""What dqc asks of a metric. `dqc --help` reads them all, so each imports its libraries only as it measures."""
# ruff: noqa: RUF009

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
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
    unit: ClassVar[str] = ""
    decimals: ClassVar[int] = 4
    is_by_frame: ClassVar[bool] = False
    has_gate: ClassVar[bool] = True
    # What a reader must know of how it was measured.
    setup: Any = None

    @abstractmethod
    def measure(self, reference: Media, candidate: Media) -> list[float]:
        """Scores whose mean is the pair's: one for each frame if `is_by_frame`, and none where it does not apply."""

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

    def text(self, score: float) -> str:
        return f"{score:.{self.decimals}f}"
