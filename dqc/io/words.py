"""Fixed choices that people type. They need no torch, so the command line's help is made from them."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Self

from dqc.errors import DqcError, suggest

if TYPE_CHECKING:
    import torch


class Word(StrEnum):
    @classmethod
    def parse(cls, given: str) -> Self:
        """In any case, and by any of a member's names."""
        word = str(given).strip().lower().replace("-", "")
        if word.upper() not in cls.__members__:
            kind, hint = cls.__name__.lower(), suggest(word, map(str, cls))
            raise DqcError(f"There is no {kind} {given!r}.{hint} Choose from: {', '.join(cls)}.")
        return cls[word.upper()]

    @classmethod
    def choices(cls) -> str:
        return "|".join(cls)


class Offload(Word):
    # The first of the others that fits.
    AUTO = "auto"
    NONE = "none"
    # One component is on the card at a time.
    MODEL = "model"
    # One block or layer is on the card at a time.
    BLOCK = "block"

    def home(self, device: torch.device) -> torch.device:
        """Where the weights are kept between calls."""
        return device if self == Offload.NONE else type(device)("cpu")


class Goal(Word):
    SIZE = "size"
    SPEED = "speed"


class Gate(Word):
    """The statistic of the samples' scores that a limit holds."""

    MEAN = "mean"
    P95 = "p95"
    WORST = "worst"


class Network(Word):
    """The one that LPIPS runs on."""

    ALEX = ALEXNET = "alex"
    VGG = VGG16 = "vgg"
