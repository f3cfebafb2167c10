"""The full description of one quantized layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from dqc.quant_methods.scheme import WHOLE, Scheme

# Of a convolution's columns. `convolution.py` says what each means.
Layout = Literal["dense", "channels_last", "upsampling"]


@dataclass(frozen=True)
class QuantSpec:
    """Everything that decides a layer's numbers. Checkpoints store it whole, so defaults can change safely."""

    method: str
    weights: Scheme
    activations: Scheme | None
    # What calibration fits. `weight.py` has the formula.
    smoothing: bool = False
    low_rank: int = 0
    gptq: bool = False
    static_activations: bool = False
    # On these denoising steps, counted from the end if negative, `wide_activations` replaces `activations`.
    wide_steps: tuple[int, ...] = ()
    wide_activations: Scheme | None = None
    layout: Layout = "dense"

    def __post_init__(self) -> None:
        inputs = [scheme for scheme in (self.activations, self.wide_activations) if scheme is not None]
        if any(scheme.rotation != self.weights.rotation for scheme in inputs):
            raise ValueError("weights and activations must be rotated alike")
        if any(scheme.trellis for scheme in inputs):
            raise ValueError("only weights can be trellis-coded")
        if not 0 <= self.low_rank < 1 << 16 or (self.static_activations and self.activations is None):
            raise ValueError(f"unknown spec {self}")

    @property
    def is_calibrated(self) -> bool:
        return self.smoothing or self.low_rank > 0 or self.gptq or self.static_activations

    def uncalibrated(self) -> QuantSpec:
        return replace(self, smoothing=False, low_rank=0, gptq=False, static_activations=False)

    def rotated(self, group: int) -> QuantSpec:
        def turn(scheme: Scheme | None) -> Scheme | None:
            return scheme and replace(scheme, rotation=group)

        weights = replace(self.weights, rotation=group)
        return replace(
            self, weights=weights, activations=turn(self.activations), wide_activations=turn(self.wide_activations)
        )

    def matmul(self, wide: bool = False) -> QuantSpec:
        """The part that a backend runs."""
        inputs = self.wide_activations if wide else self.activations
        if inputs is not None and self.static_activations and not wide:
            blocks = (WHOLE, WHOLE, None)
            if inputs.outer_block is not None:
                blocks = (inputs.block_rows, inputs.block_columns, (WHOLE, WHOLE))  # type: ignore[assignment]
            inputs = Scheme(inputs.element, inputs.scale, *blocks, inputs.rotation)
        return QuantSpec(self.method, self.weights, inputs)

    @property
    def label(self) -> str:
        """The method, with whatever departs from its defaults."""
        weights, inputs = self.weights, self.activations
        words = {
            self.method: True,
            "per-tensor": weights.is_per_tensor,
            f"{weights.block_rows}×{weights.block_columns}": weights.block_rows > 1,
            weights.scale.removeprefix("e8m0_"): weights.scale in ("e8m0_up", "e8m0_floor"),
            "dual-scale": weights.outer_block is not None and weights.scale.startswith("e8m0"),
            "rotated": weights.rotation > 0 and not weights.is_rotated_by_default,
            "unrotated": weights.rotation == 0 and weights.is_rotated_by_default,
            "weight-only": inputs is None,
            f"{inputs and inputs.element}-activations": inputs is not None
            and inputs.element != weights.decoded.element,
            "smoothed": self.smoothing,
            f"rank-{self.low_rank}": self.low_rank > 0,
            "gptq": self.gptq,
            "static": self.static_activations,
            "wide-steps": bool(self.wide_steps),
        }
        return " ".join(word for word, applies in words.items() if applies)

    @property
    def key(self) -> Any:
        """For caches. Options that are off are left out, so that a new option moves no key."""
        return _JSON.dump_python(self, mode="json", exclude_defaults=True)

    def to_json(self) -> str:
        return _JSON.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> QuantSpec:
        return _JSON.validate_json(text)


_JSON = TypeAdapter(QuantSpec)
