"""An `nn.Linear` whose inputs lie in the span of a small basis B, and which keeps only W·B of its weight W."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.errors import DqcError
from dqc.layers.weight_pieces import WeightSource
from dqc.layers.weight_view import WeightView, refuse_write

# The model's buffer, [features, rank], and each layer's parameter, [outputs, rank].
BASIS, FOLDED_WEIGHT = "time_basis", "weight_folded"
# Of both. A few coordinates carry most of an input, so their rounding does not average out: in BF16, a trained UNet's
# layers came out further off than in INT8.
FOLDED_DTYPE = torch.float16
# In a model they are held as integers, because `.to(dtype)` rounds every float.
HELD_DTYPE = torch.int16
CURE = "Quantize the original with `fold_modulation: false` in the recipe."
# Values of the weight that are folded at a time.
PIECE = 1 << 20


class FoldedLinear(nn.Linear):
    """It takes the original's inputs, so an adapter around it is exact."""

    def __init__(self, original: nn.Linear, folded_weight: Tensor, model_buffers: dict[str, Any]) -> None:
        """Take over the original layer's settings and bias, but not its weight."""
        nn.Module.__init__(self)
        vars(self).update(
            {name: value for name, value in vars(original).items() if name not in ("_parameters", "bias")}
        )
        self.compute_dtype = original.weight.dtype
        self.register_parameter("bias", original.bias)
        self.weight_folded = nn.Parameter(folded_weight.view(HELD_DTYPE), requires_grad=False)
        # The model owns the basis. Were it the layers', offloading one block would take it from the next.
        self._model_buffers = model_buffers

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return FoldedLinear.forward(self, input.to(torch.get_autocast_dtype(kind)))
        return folded_output(input, self.basis, self.fields[FOLDED_WEIGHT], self.bias)

    @property
    def basis(self) -> Tensor:
        return self._model_buffers[BASIS].view(FOLDED_DTYPE)

    @property
    def fields(self) -> dict[str, Tensor]:
        """A view of the stored tensor in its true dtype."""
        return {FOLDED_WEIGHT: self.weight_folded.view(FOLDED_DTYPE)}

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    @staticmethod
    def weight_name(layer_name: str) -> str:
        return f"{layer_name}.weight"

    def unfolded(self) -> Tensor:
        """A weight that acts as the original did on the span of the basis, and on nothing else."""
        return unfold_weight(self.fields[FOLDED_WEIGHT], self.basis, self.compute_dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """It has a shape, a dtype and a device. Its values would give DoRA, for one, the wrong norms."""
        if torch.compiler.is_compiling():
            return self.unfolded()  # The compiler drops this where only the dtype is read.
        like = torch.empty(self.weight_shape, dtype=self.compute_dtype, device="meta")
        return WeightView(like, self.weight_folded.device, _refuse_read)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight_folded.device)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.weight_folded.shape[1]}"


def folded_layers(model: nn.Module) -> dict[str, FoldedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FoldedLinear)}


def folded_tensor_names(model: nn.Module) -> list[str]:
    """Those of its state that are held as integers."""
    names = [f"{name}.{FOLDED_WEIGHT}" for name in folded_layers(model)]
    return [*names, BASIS] if names else []


def folded_output(input: Tensor, basis: Tensor, folded_weight: Tensor, bias: Tensor | None) -> Tensor:
    arithmetic = torch.float32 if input.device.type == "cpu" else FOLDED_DTYPE  # Most CPUs only emulate FP16.
    product = multiply_folded(input, basis, folded_weight, arithmetic)
    return (product if bias is None else product + bias).to(input.dtype)


def multiply_folded(input: Tensor, basis: Tensor, folded_weight: Tensor, arithmetic: torch.dtype) -> Tensor:
    coordinates = input.to(arithmetic) @ basis.to(input.device, arithmetic)
    return F.linear(coordinates, folded_weight.to(arithmetic))


def fold_rows(weight: WeightSource, basis: Tensor, start: int, stop: int) -> Tensor:
    """These rows of W·B, in the basis's dtype and on its device."""
    folded, directions = basis.new_empty(stop - start, basis.shape[1]), basis.float()
    step = max(PIECE // weight.columns, 1)
    with torch.autocast(basis.device.type, enabled=False):
        for first in range(start, stop, step):
            rows = weight.read(first, min(first + step, stop)).to(basis.device, torch.float32)
            folded[first - start :][:step] = rows @ directions
    if not folded.isfinite().all():
        raise DqcError(f"{weight.name} holds NaN, Inf or values too large for FP16. If the model is sound: {CURE}")
    return folded


def unfold_weight(folded_weight: Tensor, basis: Tensor, dtype: torch.dtype) -> Tensor:
    return (folded_weight.float() @ basis.to(folded_weight.device, torch.float32).T).to(dtype)


def _refuse_read() -> NoReturn:
    raise DqcError(
        "The weight of a folded modulation layer is not kept whole, and DoRA and fuse_lora need it. Merge the LoRA "
        f"as the model loads, with dqc.load(..., lora=FILE) or --lora. Or: {CURE}"
    )
