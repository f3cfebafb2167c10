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
    # Blocks or layers come to the card as they run. As "block:6GB", that much of a denoiser's stay there.
    BLOCK = "block"

    @classmethod
    def parse(cls, given: str) -> Self:
        word, colon, size = str(given).partition(":")
        kind = super().parse(word)
        if not colon:
            return kind
        if kind != cls.BLOCK or not size.strip()[-1:].isalpha():
            raise DqcError(f"There is no offload {given!r}. To keep some blocks on the card, write it like block:6GB.")
        return cls(f"{kind}:{size.replace(' ', '')}")

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Makes "block:6GB" a member, as `enum.Flag` does with its combinations."""
        from dqc.io.sizes import parse_bytes  # It imports pydantic.

        word, _, size = str(value).partition(":")
        if word != cls.BLOCK:
            return None
        parse_bytes(size)
        member = str.__new__(cls, value)
        member._name_ = member._value_ = str(value)
        return member

    @classmethod
    def choices(cls) -> str:
        return f"{super().choices()}[:SIZE]"

    @property
    def kind(self) -> Offload:
        """Without its size."""
        return Offload(self.partition(":")[0])

    @property
    def kept_bytes(self) -> int:
        from dqc.io.sizes import parse_bytes

        return 0 if self == self.kind else parse_bytes(self.partition(":")[2])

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
