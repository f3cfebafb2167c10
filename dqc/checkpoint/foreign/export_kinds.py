"""A quantized layer as another tool's reader sees it: what is stored and run, not how the codes were chosen."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from dqc.planning.recipe import Granularity
from dqc.quant_methods import QuantSpec


class Inputs(Enum):
    DYNAMIC = auto()
    STATIC = auto()
    UNQUANTIZED = auto()
    # Another format than the weights', or one that changes with the step.
    MIXED = auto()


@dataclass(frozen=True)
class LayerKind:
    method: str
    inputs: Inputs = Inputs.DYNAMIC
    granularity: Granularity = "channel"
    dual_scale: bool = False
    rotated: bool = False
    smoothed: bool = False
    low_rank: int = 0

    @classmethod
    def of(cls, spec: QuantSpec) -> LayerKind:
        weights, inputs = spec.weights, Inputs.STATIC if spec.static_activations else Inputs.DYNAMIC
        if spec.activations is None:
            inputs = Inputs.UNQUANTIZED
        elif spec.wide_steps or spec.activations.element != weights.decoded.element:
            inputs = Inputs.MIXED
        granularity: Granularity = (
            "tensor" if weights.is_per_tensor else "block" if weights.block_rows > 1 else "channel"
        )
        dual_scale = weights.outer_block is not None and not weights.has_tensor_scale
        return cls(spec.method, inputs, granularity, dual_scale, weights.rotation > 0, spec.smoothing, spec.low_rank)

    def __str__(self) -> str:
        words = {
            self.method: True,
            "per-tensor": self.granularity == "tensor",
            "128×128": self.granularity == "block",
            "dual-scale": self.dual_scale,
            "rotated": self.rotated,
            "weight-only": self.inputs is Inputs.UNQUANTIZED,
            "static": self.inputs is Inputs.STATIC,
            "with wide steps or another format for activations": self.inputs is Inputs.MIXED,
            "smoothed": self.smoothed,
            f"rank-{self.low_rank}": self.low_rank > 0,
        }
        return " ".join(word for word, applies in words.items() if applies)
