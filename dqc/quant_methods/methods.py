"""The methods that users name, and the full description of one quantized layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dqc.quant_methods.scheme import WHOLE, Scheme

MX_BLOCK = 32
METHODS = {
    "fp8": Scheme("e4m3", "fp32", 1, WHOLE),
    "int8": Scheme("int8", "fp32", 1, WHOLE),
    "mxfp8": Scheme("e4m3", "e8m0_up", 1, MX_BLOCK),
    "mxfp4": Scheme("e2m1", "e8m0_up", 1, MX_BLOCK),
}
# FP8's other scale layouts: (weight block, activation block).
GRANULARITIES = {"tensor": ((WHOLE, WHOLE), (WHOLE, WHOLE)), "block": ((128, 128), (1, 128))}


@dataclass(frozen=True)
class QuantSpec:
    """Everything that decides a layer's numbers. Checkpoints store it whole, so defaults can change safely."""

    method: str
    weights: Scheme
    activations: Scheme | None

    def weight_only(self) -> QuantSpec:
        return replace(self, activations=None)

    @property
    def label(self) -> str:
        """The method, with whatever departs from its defaults."""
        words = [self.method]
        if self.weights.is_per_tensor:
            words.append("per-tensor")
        elif self.weights.block_rows > 1:
            words.append(f"{self.weights.block_rows}×{self.weights.block_columns}")
        if self.weights.scale == "e8m0_floor":
            words.append("floor")
        if self.activations is None:
            words.append("weight-only")
        elif self.activations.element != self.weights.element:
            words.append(f"{self.activations.element}-activations")
        return " ".join(words)


def spec_for(
    method: str, activations: str | None = None, granularity: str = "channel", scale_rounding: str = "up"
) -> QuantSpec:
    """`activations` is a method, "none", or None for the same as the weights."""

    def scheme(name: str, is_activation: bool) -> Scheme:
        result = METHODS[name]
        if granularity in GRANULARITIES:
            rows, columns = GRANULARITIES[granularity][is_activation]
            result = replace(result, block_rows=rows, block_columns=columns)
        return replace(result, scale="e8m0_floor") if scale_rounding == "floor" else result

    inputs = None if activations == "none" else scheme(activations or method, is_activation=True)
    return QuantSpec(method, scheme(method, is_activation=False), inputs)
