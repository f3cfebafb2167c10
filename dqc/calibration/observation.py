"""What a layer's inputs look like, summed up in memory that does not grow with their number."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.models.experts import GroupedLinear

# Tokens, or patches of a convolution, that one call contributes.
ROWS_PER_CALL = 1024
# Rows that are kept as they are, for each of the two sets of samples.
KEPT_ROWS = 512


class Reservoir:
    """A uniform sample of all the rows that were added."""

    def __init__(self, random: torch.Generator) -> None:
        self.rows: Tensor | None = None
        self._random, self._lots = random, torch.empty(0)

    def add(self, rows: Tensor) -> None:
        lots = torch.cat([self._lots, torch.rand(len(rows), generator=self._random)])
        self._lots, places = lots.topk(min(KEPT_ROWS, len(lots)))
        self.rows = (rows if self.rows is None else torch.cat([self.rows, rows]))[places]


class Observation:
    """Only `held_out` sees the held-out samples, so nothing can be fitted to them."""

    def __init__(self, layer: Any, device: torch.device | None = None) -> None:
        columns, device = _columns(layer), device or layer.weight.device
        self._layer, self._random = layer, torch.Generator().manual_seed(0)
        self.fitting, self.held_out = Reservoir(self._random), Reservoir(self._random)
        # The sum of xᵀx over the rows.
        self.hessian = torch.zeros(columns, columns, device=device)
        self.channel_maxima = torch.zeros(columns, device=device)

    @staticmethod
    def nbytes(layer: Any) -> int:
        columns = _columns(layer)
        return 4 * columns * (columns + 2 * KEPT_ROWS)

    def add(self, inputs: Tensor, is_held_out: bool) -> None:
        rows = self._rows(inputs.detach())
        if len(rows) == 0:
            return
        some = rows[torch.randperm(len(rows), generator=self._random)[:ROWS_PER_CALL]].to(self.hessian.device).float()
        (self.held_out if is_held_out else self.fitting).add(some)
        if not is_held_out:
            self.hessian.addmm_(some.T, some)
            self.channel_maxima = torch.maximum(self.channel_maxima, rows.abs().amax(0).to(some))

    def move_to(self, device: torch.device) -> None:
        self.hessian, self.channel_maxima = self.hessian.to(device), self.channel_maxima.to(device)
        for reservoir in (self.fitting, self.held_out):
            reservoir.rows = None if reservoir.rows is None else reservoir.rows.to(device)

    def _rows(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        if isinstance(layer, nn.Linear | GroupedLinear):
            return inputs.reshape(-1, layer.in_features)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(inputs.reshape(-1, *inputs.shape[-3:]), layer._reversed_padding_repeated_twice, mode)
        patches = F.unfold(padded, layer.kernel_size, layer.dilation, stride=layer.stride)
        return patches.transpose(1, 2).reshape(-1, len(self.hessian))  # A grouped convolution's groups are pooled.


def _columns(layer: Any) -> int:
    """Grouped experts are fitted as one matrix, to the inputs of all of them."""
    return layer.in_features if isinstance(layer, GroupedLinear) else layer.weight[0].numel()
