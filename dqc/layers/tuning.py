"""Tune the layers' GPU kernels for every count of rows ahead of time, so that no request has to."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dqc.backends import choose
from dqc.layers.experts import QuantExperts
from dqc.layers.linear import QuantLinear
from dqc.layers.product import multiply
from dqc.quant_methods.weight import empty_fields


@torch.no_grad()
def tune_kernels(pipe: Any) -> None:
    """Run one layer of each kind with each size class of rows, as the pipeline would in the present autocast mode."""
    # Only diffusers knows where an offloaded pipeline runs, and only under this name.
    device = getattr(pipe, "_execution_device", None) or pipe.device
    if device.type != "cuda":
        return
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    models = (model for model in pipe.components.values() if isinstance(model, nn.Module))
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, QuantLinear | QuantExperts))
    kinds = {
        (layer.problem(device, autocast or layer.compute_dtype, wide), layer.pin, layer.spec, wide, _bias_dtype(layer))
        for layer in layers
        for wide in (False, bool(layer.spec.wide_steps))
    }
    for problem, pin, spec, wide, bias_dtype in sorted(kinds, key=repr):
        backend, channels, columns = choose(problem, pin), problem.out_features, problem.in_features
        # The layer's own weight may be offloaded. Only the time matters here, so any bytes will do.
        fields = empty_fields(spec, channels, columns, device)
        bias = None if bias_dtype is None else torch.zeros(channels, dtype=bias_dtype, device=device)
        with torch.autocast("cuda", enabled=False):
            for rows in backend.warm_up_rows():
                x = torch.ones(rows, columns, dtype=problem.dtype, device=device)
                multiply(backend, spec, fields, x, bias, wide)


def _bias_dtype(layer: QuantLinear | QuantExperts) -> torch.dtype | None:
    return None if layer.bias is None else layer.bias.dtype
