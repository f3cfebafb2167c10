"""The methods that `fit` tries on each kind of component, and how faithful each is."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple


class Traits(NamedTuple):
    # Signal-to-noise of a matmul on Gaussian values, in dB: with quantized activations, and weight-only.
    snr: float
    weight_only_snr: float
    # The first compute capability with tensor cores for the format that dqc uses.
    native_from: tuple[int, int]


# The tests hold each figure to the method itself, and to the backends' own rules.
TRAITS = {
    "int8": Traits(39.1, 42.0, (8, 0)),
    "w6a8": Traits(34.4, 35.0, (8, 0)),
    "w5a8": Traits(29.0, 29.2, (8, 0)),
    "fp8": Traits(28.6, 31.5, (8, 9)),
    "mxfp8": Traits(28.6, 31.5, (10, 0)),
    "w4a8": Traits(23.4, 23.5, (8, 0)),
    "nvfp4": Traits(18.1, 21.7, (10, 0)),
    "w3a8": Traits(17.3, 17.3, (8, 0)),
    "mxfp4": Traits(16.0, 19.1, (10, 0)),
}
# Each is the most faithful for its size.
TEXT_ENCODER_METHODS = ("int8", "w6a8", "w5a8", "w4a8")


@dataclass(frozen=True)
class Choice:
    method: str = "none"
    weight_only: bool = False
    # None: the card is not known.
    native: bool | None = True

    @property
    def snr(self) -> float:
        if self.method == "none":
            return math.inf
        return TRAITS[self.method].weight_only_snr if self.weight_only else TRAITS[self.method].snr

    def to_dict(self) -> dict[str, Any]:
        return {"method": self.method, **({"activations": "none"} if self.weight_only else {})}


def denoiser_choices(capability: tuple[int, int] | None) -> list[Choice]:
    """Where a format is emulated, quantizing its activations would cost fidelity and gain no speed."""
    native = {method: capability and capability >= traits.native_from for method, traits in TRAITS.items()}
    return [Choice(), *(Choice(method, is_native is False, is_native) for method, is_native in native.items())]


def text_encoder_choices() -> list[Choice]:
    """A text encoder runs once a picture, so only its size matters."""
    return [Choice(), *(Choice(method, True) for method in TEXT_ENCODER_METHODS)]


def decoder_choices(capability: tuple[int, int] | None) -> list[Choice]:
    is_emulated = capability is not None and capability < TRAITS["int8"].native_from
    return [Choice(), Choice("int8", is_emulated)]


def combined_snr(*choices: Choice) -> float:
    noise = sum(10 ** (-choice.snr / 10) for choice in choices)
    return -10 * math.log10(noise) if noise else math.inf
