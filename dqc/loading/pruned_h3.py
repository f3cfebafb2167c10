"""MiniMax-H3 as ComfyUI's "pruned" files hold it: a table of the time, and modulation layers that read its few columns.

Those layers' inputs lie on one curve. With B as a basis for it, the table holds the curve times B, and W becomes W·B.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.checkpoint.foreign.comfy_models import is_pruned_away
from dqc.checkpoint.lazy_tensors import Computed
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.layers.weight_pieces import CPU_PIECE, require_finite
from dqc.loading.stream import Stream
from dqc.rewrites.fold.basis import BF16_ROUNDING, fit_basis, worst_errors

TABLE_ROWS = 1025
RANK_STEP = 8
# What a plan counts on, before the time embedder has been read.
PLANNED_RANK = 32
_EMBEDDER = "time_embedder."


def pruned(stream: Stream) -> tuple[Stream, Tensor]:
    """The stream without its time embedder, and the table."""
    # Every other point is a row of the table. Those between choose the rank.
    curve = time_curve(stream, torch.linspace(0, 1, 2 * TABLE_ROWS - 1))
    basis = fit_basis(curve[::2])
    errors = worst_errors(basis, curve[1::2])
    ranks = range(RANK_STEP, basis.shape[1], RANK_STEP)
    basis = basis[:, : next((rank for rank in ranks if errors[rank] <= BF16_ROUNDING), None)].contiguous()
    stored = {name: tensor for name, tensor in stream.stored.items() if not name.startswith(_EMBEDDER)}
    for layer in _modulations(stream.model):
        stored[f"{layer}.weight"] = _projected(stored[f"{layer}.weight"], basis)
    return replace(stream, model=narrowed(stream.model, basis.shape[1]), stored=stored), curve[::2] @ basis


def narrowed(model: Any, rank: int = PLANNED_RANK) -> nn.Module:
    """A copy of a model on `meta`, with the shapes that the file has."""
    model = copy.deepcopy(model)
    model.time_embedder = nn.Identity()
    for name in _modulations(model):
        layer = model.get_submodule(name)
        model.set_submodule(name, nn.Linear(rank, layer.out_features, device="meta", dtype=layer.weight.dtype))
    return model


def _modulations(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules() if is_pruned_away(model, name) and not name.startswith(_EMBEDDER)]


@torch.no_grad()
def time_curve(stream: Stream, times: Tensor) -> Tensor:
    """What the modulation layers get at these times, with any LoRA merged."""
    model: Any = stream.model
    names = [name for name in stream.stored if name.startswith(_EMBEDDER)]
    weights = {name.removeprefix(_EMBEDDER): stream.stored[name].whole().float() for name in names}
    curve = F.silu(torch.func.functional_call(model.time_embedder, weights, model.time_proj(times)))
    require_finite(f"{_EMBEDDER}*", curve)
    return curve


def _projected(weight: ReadableTensor, basis: Tensor) -> Computed:
    step = max(CPU_PIECE // len(basis), 1)  # A piece of the result stands for far more of the weight.

    def compute(start: int, stop: int) -> Tensor:
        result = torch.empty(stop - start, basis.shape[1])
        for first in range(start, stop, step):
            result[first - start :][:step] = weight.rows(first, min(first + step, stop)).float() @ basis
        return result

    return Computed(weight.path, torch.float32, (weight.shape[0], basis.shape[1]), compute)
