"""Each quantized layer's error on inputs from a real generation.

Only a few inputs are kept, and the unquantized weights are read from the source one at a time afterwards, so the two
models are never in memory together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.layers import QuantConv, QuantExperts, QuantLayer, quant_layers
from dqc.layers.folded import folded_layers
from dqc.layers.state import Replaced
from dqc.models.components import models_of, qualified
from dqc.models.experts import GroupedLinear
from dqc.plan import FOLDED
from dqc.tools.metrics.tensors import LayerError, tensor_error
from dqc.tools.runs.base import Model

# For each layer: this many calls from across the denoising steps, and this many tokens, or pixels a side, of each.
CALLS = 8
TOKENS = 8


class LayerProbe:
    def __init__(self, pipe: Any) -> None:
        self._layers = {name: quant_layers(model) | folded_layers(model) for name, model in models_of(pipe).items()}
        self._kept: dict[Replaced, dict[int, list[Tensor]]] = defaultdict(dict)
        self._calls: dict[Replaced, int] = defaultdict(int)
        self._random = torch.Generator().manual_seed(0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layers in self._layers.values():
                for layer in layers.values():
                    stack.enter_context(layer.register_forward_pre_hook(self._keep))
            yield

    @torch.no_grad()
    def errors(self, reference: Model) -> list[LayerError]:
        """The worst first."""
        rows = []
        for component, layers in self._layers.items():
            if not layers:
                continue
            read = reference.weight_reader(component)
            for name, layer in layers.items():
                weight = read(layer.weight_name(name)) if layer in self._kept else None
                if weight is not None and weight.shape == layer.weight_shape and weight.itemsize > 1:
                    error = self._error(layer, weight.cpu().float())
                    method = layer.spec.label if isinstance(layer, QuantLayer) else FOLDED
                    rows.append(LayerError(name=qualified(component, name), method=method, relative_l2=error))
        return sorted(rows, key=lambda row: -(torch.inf if row.relative_l2 is None else row.relative_l2))

    def _keep(self, layer: Replaced, inputs: tuple[Tensor, ...]) -> None:
        """Reservoir sampling, since the number of calls is not known."""
        seen = self._calls[layer]
        self._calls[layer] += 1
        slot = seen if seen < CALLS else self._draw(seen + 1)
        if slot >= CALLS or not inputs or inputs[0].numel() == 0:
            return
        routing = []
        if isinstance(layer, QuantExperts):  # Each of the tokens stays with its expert.
            places = torch.randperm(len(inputs[0]), generator=self._random)[:TOKENS].sort().values.to(inputs[0].device)
            part, routing = inputs[0][places], [torch.searchsorted(places, inputs[1].long()).cpu()]
        elif isinstance(layer, QuantConv):
            part = self._patch(layer, inputs[0])
        else:
            rows = inputs[0].reshape(-1, inputs[0].shape[-1])
            part = rows[torch.randperm(len(rows), generator=self._random)[:TOKENS]]
        self._kept[layer][slot], self._device = [part.cpu(), *routing], part.device  # They would fill a small card.

    def _patch(self, layer: QuantConv, x: Tensor) -> Tensor:
        """It wraps around where it would be smaller than the kernel, since a subclass pads its input only later."""
        patch = x[-1:].flatten(2, x.ndim - len(layer.weight_shape) + 2)  # Some 2-D layers take a video of one frame.
        for axis, (taps, gap) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True), 2):
            side = patch.shape[axis]
            start, length = self._draw(max(side - TOKENS, 0) + 1), max(min(side, TOKENS), gap * (taps - 1) + 1)
            patch = patch.index_select(axis, torch.arange(start, start + length, device=x.device) % side)
        return patch

    def _draw(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self._random))

    def _error(self, layer: Replaced, weight: Tensor) -> float | None:
        dense: Callable[..., Tensor]
        quantized: Callable[..., Tensor] = layer
        if isinstance(layer, QuantExperts):
            dense = GroupedLinear(nn.Parameter(weight), layer.is_transposed)
        else:
            product: Callable[..., Tensor] = F.linear
            if isinstance(layer, QuantConv):  # Without a subclass's own `forward`, which may keep state.
                product = partial(_dense_convolution, layer)
                quantized = partial(QuantConv.forward, layer, upsample=layer.spec.layout == "upsampling")
            dense = partial(product, weight=weight, bias=None if layer.bias is None else layer.bias.cpu().float())
        calls, home = self._kept[layer].values(), layer.weight.device
        expected = torch.cat([dense(part.float(), *rest).to(part.dtype).flatten() for part, *rest in calls])
        layer.to(self._device)  # An offloaded layer is brought to the card only when its model runs.
        actual = [quantized(*(tensor.to(self._device) for tensor in call)).flatten().cpu() for call in calls]
        layer.to(home)
        error = tensor_error(expected, torch.cat(actual))
        return error.relative_l2 if error else None


def _dense_convolution(layer: QuantConv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    upsampled = F.interpolate(x, scale_factor=2) if layer.spec.layout == "upsampling" else x
    return layer._conv_forward(upsampled, weight, bias)
