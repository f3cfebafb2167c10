"""Real diffusers blocks at real size, with no weights behind them, and the inputs that their own models give them."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from benchmarks.gpu_cost.pretend_card import DEVICE
from dqc.backends import expected
from dqc.errors import DqcError
from dqc.models.components import kinds_of, models_of
from dqc.plan import Plan
from dqc.planning import convert, selection
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe
from dqc.tools.bench.run import installed_peers
from dqc.tools.bench.workloads import ARCHITECTURES, Workload

DTYPE = torch.bfloat16
# Each is the second of its kind, so that its inputs lie in memory as the block before leaves them.
BLOCKS = {
    "single": ("flux", "single_transformer_blocks.1"),
    "double": ("flux", "transformer_blocks.1"),
    "qwen-image": ("qwen-image", "transformer_blocks.1"),
    "wan": ("wan", "blocks.1"),
}


class _Reached(Exception):
    """Stops the model at the block."""


def build(name: str) -> tuple[nn.Module, nn.Module, Any]:
    """The model on `meta`, its block, and the block's (args, kwargs)."""
    architecture, path = BLOCKS[name]
    depth = 6 if architecture == "flux" else 2
    workload: Workload = ARCHITECTURES[architecture].build(architecture, torch.device("meta"), DTYPE, blocks=depth)
    block, calls = workload.model.requires_grad_(False).get_submodule(path), []

    def capture(module: nn.Module, *call: Any) -> None:
        calls.append(call)
        raise _Reached

    with block.register_forward_pre_hook(capture, with_kwargs=True), suppress(_Reached):
        workload.forward(workload.model, DTYPE)()
    return workload.model, block, calls[0]


def put_on_card(model: nn.Module, method: str, mode: FakeTensorMode) -> None:
    """Quantize as `method` says. Each layer gets the backend that is expected to win, since nothing can be timed."""
    package, _, peer_method = method.partition("-")
    plan = _install(copy.deepcopy(model), peer_method) if package == "torchao" else None
    if plan is None and method != "bf16":
        _install(model, method)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module.register_parameter(name, nn.Parameter(on_card(parameter, mode), requires_grad=False))
    if plan is None:
        with mock.patch("dqc.layers.linear.choose", lambda problem, pin: expected(problem)):
            convert.choose_backends(model, (), DEVICE)
        return
    peer = next((peer for peer in installed_peers() if peer.package == package), None)
    if peer is None or peer_method not in peer.methods:
        raise DqcError(f"{method} cannot be counted. With torchao installed, torchao-fp8 and torchao-int8 can.")
    with mode, mock.patch("torch.cuda.is_available", return_value=True):
        peer.quantize(model, plan, peer_method)


def on_card(like: Tensor, mode: FakeTensorMode) -> Tensor:
    shape, strides, dtype = like.shape, like.stride(), like.dtype
    with mode:
        return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


def _install(model: nn.Module, method: str) -> Plan:
    recipe, models = Recipe.of(method), models_of(model)
    chosen = selection.select(recipe, selection.recipes_by_component(recipe, kinds_of(models)), models)
    for _, name, spec in selection.chosen_layers(chosen):
        convert.install(model, name, spec)
    return describe(models, chosen)
