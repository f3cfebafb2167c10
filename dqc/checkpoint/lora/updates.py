"""What a layer's tensors do to its weight and its bias: LoRA, LoCon, LoHa, LoKr, DoRA, differences and new values."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.lora.keys import Layer
from dqc.checkpoint.lora.matrices import Matrix, MisfitError, combined, kronecker, product, stored, tucker
from dqc.checkpoint.lora.request import Lora
from dqc.errors import DqcError

# peft options under which the tensors alone do not say what the adapter computes.
_UNMERGEABLE_OPTIONS = ("fan_in_fan_out", "use_qalora", "alora_invocation_tokens", "layer_replication")
# These initializations subtract their starting point from the model, so the adapter belongs to other weights.
_INITIALIZATIONS_THAT_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Scaling:
    # peft's config. In a pipeline's file, each option has its component's prefix.
    options: Mapping[str, Any]

    @classmethod
    def of(cls, lora: Lora, metadata: Mapping[str, str], alpha_is_in_header: bool) -> Scaling:
        try:
            options = lora.adapter_config | json.loads(metadata.get("lora_adapter_metadata", "{}"))
        except (ValueError, TypeError) as error:
            raise DqcError(f"The adapter metadata in {lora.path} is damaged. Download it again.") from error
        return cls(options or ({"lora_alpha": metadata.get("alpha")} if alpha_is_in_header else {}))

    def factor(self, layer: Layer, rank: int | None) -> float:
        """`rank` is None for a LoKr of two full matrices, which LyCORIS does not scale and peft does."""
        try:
            self._require_mergeable(layer)
            if "alpha" in layer.entries:
                alpha = _only_number(layer)
            else:
                alpha = self._patterned(layer, "alpha_pattern", "lora_alpha", "alpha")
                rank = rank or self._patterned(layer, "rank_pattern", "r")
            if alpha is None or rank is None:
                return 1.0
            factor = float(alpha) / (math.sqrt(rank) if self._option(layer, "use_rslora") else rank)
        except (re.error, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise MisfitError(f"its adapter config is damaged ({error})") from error
        if not math.isfinite(factor):
            raise MisfitError(f"its alpha is {alpha}")
        return factor

    def _require_mergeable(self, layer: Layer) -> None:
        for name in _UNMERGEABLE_OPTIONS:
            if self._option(layer, name):
                raise MisfitError(f"it was trained with peft's {name}")
        if str(start := self._option(layer, "init_lora_weights")).startswith(_INITIALIZATIONS_THAT_CHANGE_THE_MODEL):
            raise MisfitError(f"it was trained on weights that peft's {start} initialization had changed")

    def _option(self, layer: Layer, name: str) -> Any:
        return self.options.get(layer.prefix + name, self.options.get(name))

    def _patterned(self, layer: Layer, patterns: str, *defaults: str) -> Any:
        for pattern, value in (self._option(layer, patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer.name):
                return value
        return next((value for name in defaults if (value := self._option(layer, name)) is not None), None)


def _only_number(layer: Layer) -> float:
    if (alpha := layer.entries["alpha"].tensor).numel != 1:
        raise MisfitError(f"its alpha holds {alpha.numel} numbers")
    return float(alpha.read(0, 1))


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

    def applied(self, before: Matrix, strength: float) -> Matrix:
        """`strength` moves along the line from the old tensor to the new one, so 0 changes nothing."""
        if self.replaces:
            after = self.values
        elif self.magnitudes:
            after = _renormalized(combined(torch.add, before, self.values), *self.magnitudes)
        else:
            return combined(partial(torch.add, alpha=strength), before, self.values)
        return combined(partial(torch.lerp, weight=strength), before, after)


def updates_of(layer: Layer, scaling: Scaling) -> list[Update]:
    """In the order to apply them. Every tensor of the layer is used, or this raises `MisfitError`."""
    reader = _Reader(layer, scaling)
    updates = list(reader.updates())
    if unused := sorted(layer.entries.keys() - reader.used):
        raise MisfitError(f"{layer.entries[unused[0]].key} lacks the factors that it goes with")
    return updates


class _Reader:
    def __init__(self, layer: Layer, scaling: Scaling) -> None:
        self.layer, self.scaling = layer, scaling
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
        return None

    def _scaled(self, values: Matrix, rank: int | None) -> Matrix:
        self.used.add("alpha")
        return values.times(self.scaling.factor(self.layer, rank))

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
