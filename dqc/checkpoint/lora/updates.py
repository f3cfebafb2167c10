"""What a layer's tensors do to its weight and its bias: LoRA, LoCon, LoHa, LoKr, DoRA, differences and new values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.lora.header import Header
from dqc.checkpoint.lora.keys import Layer
from dqc.checkpoint.lora.matrices import Matrix, MisfitError, combined, kronecker, product, stored, tucker
from dqc.errors import DqcError


class Magnitudes(NamedTuple):
    """DoRA's learned norms: one for each output, or, as LyCORIS and OneTrainer also train them, for each input."""

    values: Matrix
    of_inputs: bool


@dataclass(frozen=True)
class Update:
    field: Literal["weight", "bias"]
    values: Matrix
    # The values take the tensor's place, and are not added to it.
    replaces: bool = False
    magnitudes: Magnitudes | None = None
    # Whether a gated MLP's fused layer has the gate's rows first. None if the file does not say.
    is_gate_first: bool | None = None

    def applied(self, before: Matrix, strength: float) -> Matrix:
        """`strength` moves along the line from the old tensor to the new one, so 0 changes nothing."""
        if self.replaces:
            after = self.values
        elif self.magnitudes:
            after = _renormalized(combined(torch.add, before, self.values), *self.magnitudes)
        else:
            return combined(partial(torch.add, alpha=strength), before, self.values)
        return combined(partial(torch.lerp, weight=strength), before, after)


def updates_of(layer: Layer, header: Header) -> list[Update]:
    """In the order to apply them. Every tensor of the layer is used, or this raises `MisfitError`."""
    reader = _Reader(layer, header)
    updates = [replace(update, is_gate_first=header.is_on(layer, "swiglu_gate_first")) for update in reader.updates()]
    if unused := sorted(layer.entries.keys() - reader.used):
        raise MisfitError(f"{layer.entries[unused[0]].key} lacks the factors that it goes with")
    return updates


class _Reader:
    def __init__(self, layer: Layer, header: Header) -> None:
        self.layer, self.header = layer, header
        self.used: set[str] = set()

    def updates(self) -> Iterator[Update]:
        for field in ("weight", "bias"):
            if self._has(field):
                yield Update(field, self._take(field), replaces=True)
        if terms := list(self._weight_terms()):
            yield Update("weight", reduce(partial(combined, torch.add), terms), magnitudes=self._magnitudes())
        if self._has("up_bias", "down"):
            yield Update("bias", self._scaled(self._take("up_bias"), self._take("down").height))
        if self._has("diff_bias"):
            yield Update("bias", self._take("diff_bias"))

    def _weight_terms(self) -> Iterator[Matrix]:
        if self._has("up", "down"):
            up, down = self._take("up"), self._take("down")
            values = tucker(up, self._take("mid"), down) if self._has("mid") else product(up, down)
            yield self._scaled(values, down.height)
        if self._has("embedding_up", "embedding_down"):
            up, down = self._take("embedding_up"), self._take("embedding_down")
            yield self._scaled(product(down.transposed(), up.transposed()), down.height)
        if self._has("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"):
            values = combined(torch.mul, self._factored("hada", 1), self._factored("hada", 2))
            yield self._scaled(values, self._take("hada_w1_b").height)
        if all(self._has(f"lokr_w{n}") or self._has(f"lokr_w{n}_a", f"lokr_w{n}_b") for n in (1, 2)):
            rank = next((self._take(role).height for role in ("lokr_w2_b", "lokr_w1_b") if self._has(role)), None)
            yield self._scaled(kronecker(self._factored("lokr", 1), self._factored("lokr", 2)), rank)
        if self._has("diff"):
            self.used.add("alpha")  # A difference has no rank, so an alpha beside it scales nothing.
            yield self._take("diff")

    def _factored(self, family: str, number: int) -> Matrix:
        """One of LyCORIS's two matrices: whole, as a product, or as a Tucker decomposition."""
        whole, core = f"{family}_w{number}", f"{family}_t{number}"
        if self._has(whole):
            return self._take(whole)
        up, down = self._take(f"{whole}_a"), self._take(f"{whole}_b")
        return tucker(up.transposed(), self._take(core), down) if self._has(core) else product(up, down)

    def _magnitudes(self) -> Magnitudes | None:
        if self._has("magnitude"):
            return Magnitudes(self._take("magnitude"), of_inputs=False)
        if self._has("dora_scale"):
            values = self._take("dora_scale")
            return Magnitudes(values, of_inputs=values.height == 1 < values.width)
        if self._has("up") and self.header.is_on(self.layer, "use_dora"):
            raise MisfitError("it was trained as a DoRA, and the file has lost its magnitudes")
        return None

    def _scaled(self, values: Matrix, rank: int | None) -> Matrix:
        self.used.add("alpha")
        return values.times(self.header.factor(self.layer, rank))

    def _has(self, *roles: str) -> bool:
        return all(role in self.layer.entries for role in roles)

    def _take(self, role: str) -> Matrix:
        key, tensor = self.layer.entries[role]
        if not tensor.dtype.is_floating_point or not tensor.numel:
            raise MisfitError(f"{key} is {tensor.dtype} {list(tensor.shape)}, which holds no weights")
        self.used.add(role)
        matrix = stored(tensor)

        def finite_rows(start: int, stop: int) -> Tensor:
            if not (rows := matrix.rows(start, stop)).isfinite().all():
                raise DqcError(f"{key} in {tensor.path} holds NaN or infinity. Its training diverged: use another.")
            return rows

        return matrix._replace(rows=finite_rows)


def _renormalized(weight: Matrix, magnitudes: Matrix, of_inputs: bool) -> Matrix:
    tiny = torch.finfo(torch.float32).tiny

    @cache
    def input_factors() -> Tensor:
        """Takes a pass of its own, since an input's norm spans every row."""
        squares = reduce(torch.add, (band.square().sum(0) for band in weight.bands()))
        norms = squares.view(magnitudes.width, -1).sum(1).sqrt()
        factors = torch.where(norms > tiny, magnitudes.whole().flatten() / norms, 0)
        return factors.repeat_interleave(weight.width // magnitudes.width)

    def rows(start: int, stop: int) -> Tensor:
        values = weight.rows(start, stop)
        if of_inputs:
            return values * input_factors()
        return values / values.norm(dim=1, keepdim=True).clamp_min(tiny) * magnitudes.whole().view(-1, 1)[start:stop]

    return weight._replace(rows=rows)
