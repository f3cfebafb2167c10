"""Tune the layers' GPU kernels for every count of rows ahead of time, so that no request has to."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from dqc.backends import choose
from dqc.layers.linear import QuantLinear
from dqc.layers.product import multiply
from dqc.quant_methods.weight import empty_fields


@torch.no_grad()
def tune_kernels(components: Iterable[object], device: torch.device) -> None:
    """Run one layer of each kind once for each size class, as it would run on `device` in the present autocast mode."""
    if device.type != "cuda":
        return
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    modules = (module for model in components if isinstance(model, nn.Module) for module in model.modules())
    kinds = {
        (layer.problem(device, autocast or layer.compute_dtype, wide), layer.pin, layer.spec, wide, _bias_dtype(layer))
        for layer in modules
        if isinstance(layer, QuantLinear)
        for wide in {False, bool(layer.spec.wide_steps)}
    }
    for problem, pin, spec, wide, bias_dtype in sorted(kinds, key=repr):
        backend, shape = choose(problem, pin), (problem.out_features, problem.in_features)
        # The layer's own weight may be offloaded. Only the time matters here, so any bytes will do.
        fields = empty_fields(spec, *shape, device)
        bias = None if bias_dtype is None else torch.zeros(shape[0], dtype=bias_dtype, device=device)
        for rows in backend.warm_up_rows():
            x = torch.ones(rows, shape[1], dtype=problem.dtype, device=device)
            with torch.autocast("cuda", enabled=False):
                multiply(backend, spec, fields, x, bias, wide)


def _bias_dtype(layer: QuantLinear) -> torch.dtype | None:
    return None if layer.bias is None else layer.bias.dtype
