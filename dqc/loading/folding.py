"""The fold of the modulation, as a rewrite of a stream: each folded weight is computed as it is read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint.lazy_tensors import Computed
from dqc.checkpoint.lora import MergedTensor
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor
from dqc.layers.folded import BASIS, FOLDED_WEIGHT, fold_rows
from dqc.layers.weight_pieces import WeightSource
from dqc.loading.stream import Stream
from dqc.rewrites.fold.fitting import Draft, fit_fold
from dqc.rewrites.fold.installing import install_blank_fold
from dqc.rewrites.fold.record import Fold


@dataclass(frozen=True, eq=False)
class Folding:
    fold: Fold
    # None: the model is only being planned, or gets its tensors from a peer.
    basis: Tensor | None = None

    @classmethod
    def fitted(cls, stream: Stream, draft: Draft, device: torch.device) -> Folding | None:
        """The basis is fitted on the CPU, and the weights will be folded on `device`."""
        if (fitted := fit_fold(stream.model, draft, partial(_weight, stream))) is None:
            return None
        fold, basis = fitted
        return cls(fold, basis.to(device))

    def folded_weights(self, stream: Stream) -> dict[str, ReadableTensor]:
        """By layer. The stream's model must not be folded yet."""
        assert self.basis is not None, "fitting comes before streaming"
        weights: dict[str, ReadableTensor] = {}
        for name in self.fold.layers:
            weight = _weight(stream, f"{name}.weight", keeps_loras=True)
            path, shape = stream.stored[weight.name].path, (weight.rows, self.fold.rank)
            weights[name] = Computed(path, self.basis.dtype, shape, partial(fold_rows, weight, self.basis))
        return weights

    def applied_to(self, stream: Stream) -> Stream:
        """The stream's model, which is on `meta`, is folded in place."""
        stored = dict(stream.stored)
        if self.basis is not None:
            stored[BASIS] = HeldTensor.of(Path(), self.basis)
            for name, weight in self.folded_weights(stream).items():
                del stored[f"{name}.weight"]
                stored[f"{name}.{FOLDED_WEIGHT}"] = weight
        install_blank_fold(stream.model, self.fold)
        return replace(stream, stored=stored)


def _weight(stream: Stream, name: str, keeps_loras: bool = False) -> WeightSource:
    """Rounded as the model would hold it. With `keeps_loras` a merged weight is not, which would erase a weak one."""
    stored = stream.stored[name]
    dtype = stored.dtype if keeps_loras and isinstance(stored, MergedTensor) else stream.model.get_parameter(name).dtype
    rows = stored.shape[0]
    return WeightSource(name, rows, stored.numel // rows, lambda start, stop: stored.rows(start, stop).to(dtype))
