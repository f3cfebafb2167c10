"""Give vLLM-Omni's denoisers the speed-ups of their checkpoints and of the recipe, or refuse."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.integrations.vllm.attention import backends_in
from dqc.integrations.vllm.config import DqcQuantizationConfig, StoredConfig
from dqc.integrations.vllm.steps import open_requests
from dqc.layers import quant_layers
from dqc.layers.step_policy import follow_steps
from dqc.models.components import ALONE
from dqc.models.patterns import Patterns
from dqc.models.structure import NUMBERED_BLOCK
from dqc.models.tokens import EVERY_TOKEN, LAYOUTS, Arguments, Layout, Parts
from dqc.planning.recipe import Recipe
from dqc.speedups import SPEEDUPS, States, skipping_steps
from dqc.speedups.attention import QuantizedAttention
from dqc.speedups.sparse_attention import SparseAttention
from dqc.speedups.sparse_calls import CallReader

QUANTIZED, SPARSE = QuantizedAttention.key, SparseAttention.key
ATTENTION_KEYS = QUANTIZED, SPARSE
# Omni's denoisers that take the arguments, and order the tokens, as this class of diffusers' does.
SAME_TOKENS = {
    "FluxTransformer2DModel": "FluxTransformer2DModel",
    "FluxKontextTransformer2DModel": "FluxTransformer2DModel",
    "Flux2Transformer2DModel": "Flux2Transformer2DModel",
    "QwenImageTransformer2DModel": "QwenImageTransformer2DModel",
    "WanTransformer3DModel": "WanTransformer3DModel",
    "ZImageTransformer2DModel": "ZImageTransformer2DModel",
}
# Those whose order Ulysses keeps. FLUX.2 may split its text among the ranks too.
SAME_UNDER_ULYSSES = ("QwenImageTransformer2DModel", "WanTransformer3DModel", "ZImageTransformer2DModel")


def apply_speedups(
    pipeline: nn.Module,
    options: Any,
    denoisers: Mapping[str, nn.Module],
    checkpoints: Mapping[str, Source],
    config: DqcQuantizationConfig | None,
) -> None:
    recipe = config.recipe if config else Recipe.of("none")
    stored = {name: checkpoints[name].models[ALONE].speedups for name in denoisers if name in checkpoints}
    is_unplaced = isinstance(config, StoredConfig) and config.speedups and not stored
    if is_unplaced or (not denoisers and (recipe.wide_steps or any(recipe.speedups.values()))):
        raise DqcError(f"dqc finds no denoiser in vLLM-Omni's {type(pipeline).__name__}. Remove the speed-ups.")
    followers = []
    for component, model in denoisers.items():
        states = stored.get(component, {}) | _states_from(recipe, component, model)
        followers += _apply(model, {key: state for key, state in states.items() if state}, options)
    if followers:
        open_requests(pipeline, options, followers[0])
    for key in skipping_steps(followers):
        SPEEDUPS[key].check_scheduler(pipeline.scheduler, {})


def _states_from(recipe: Recipe, component: str, model: nn.Module) -> States:
    """None switches off what a checkpoint has."""
    ignore, states = Patterns(recipe.ignore), dict(recipe.speedups)
    layers = [name for name in backends_in(model) if NUMBERED_BLOCK.search(name)]
    layers = [name for name in layers if not ignore.matching(component, name)]
    for key, setting in recipe.speedups.items():
        if setting and key in ATTENTION_KEYS and not layers:
            raise DqcError(_reaches_no_layer(key))
        if setting and key == QUANTIZED:
            states[key] = dict.fromkeys(layers, setting)
        elif setting and key == SPARSE:
            states[key] = _sparse_state(setting, model, layers)
        elif setting:
            states[key] = SPEEDUPS[key].state_for(setting, component, model, ignore)
    return states


def _apply(model: nn.Module, states: States, options: Any) -> list[str]:
    """Return the keys that follow the steps."""
    skipping = skipping_steps(states)
    if others := states.keys() - {*ATTENTION_KEYS, *skipping}:
        raise DqcError(f"dqc cannot run {min(others)} in vLLM-Omni. Remove it.")
    followers = []
    if QUANTIZED in states:
        _quantize_attention(model, states[QUANTIZED])
    if SPARSE in states:
        _make_sparse(model, states[SPARSE], options.parallel_config)
        followers += ["exact_steps"] if states[SPARSE]["exact_steps"] else []
    for key in skipping:
        if options.cache_backend not in (None, "none"):
            raise DqcError(f"{key} cannot work beside --cache-backend, which counts on every step. Use one of them.")
        SPEEDUPS[key].apply(model, states[key])
        followers.append(key)
    if wide_steps := next(filter(None, (layer.spec.wide_steps for layer in quant_layers(model).values())), None):
        follow_steps(model, wide_steps)
        followers.append("wide_steps")
    return followers


def _quantize_attention(model: nn.Module, modes: Mapping[str, str]) -> None:
    backends = backends_in(model)
    if backends.keys().isdisjoint(modes):
        raise DqcError(_reaches_no_layer(QUANTIZED))
    for name, backend in backends.items():
        backend.mode = modes.get(name, "none")


def _sparse_state(setting: Any, model: nn.Module, layers: list[str]) -> dict[str, Any]:
    keys = setting if isinstance(setting, dict) else {"share": setting}
    if not keys.get("all_tokens"):
        over_the_sequence = _layout_of(model).layers_of(model)
        layers = [name for name in layers if name in over_the_sequence]
    if not layers:
        raise DqcError(_reaches_no_layer(SPARSE))
    return SPEEDUPS[SPARSE].parse_state(keys | {"layers": layers})


def _make_sparse(model: nn.Module, state: Mapping[str, Any], parallel: Any) -> None:
    keeps_order = state["all_tokens"] or type(model).__name__ in SAME_UNDER_ULYSSES
    if parallel.allgather_degree > 1 or (parallel.ulysses_degree > 1 and not keeps_order):
        raise DqcError(
            f"dqc cannot tell {type(model).__name__}'s tokens apart when they are split so, which {SPARSE} needs. "
            "Use --tensor-parallel-size instead."
        )
    backends = backends_in(model)
    if not backends.keys() >= set(state["layers"]):
        raise DqcError(_reaches_no_layer(SPARSE))
    for name in state["layers"]:
        backends[name].is_sparse = True
    layout = EVERY_TOKEN if state["all_tokens"] else _layout_of(model)
    CallReader(model).set(layout, state["share"], state["exact_steps"])


def _layout_of(model: nn.Module) -> Layout:
    if (twin := SAME_TOKENS.get(type(model).__name__)) is None:
        raise DqcError(
            f"dqc does not know which tokens of vLLM-Omni's {type(model).__name__} are text, sound or conditioning, "
            f"which {SPARSE} must keep exact. If it has none, write {{share: 0.25, all_tokens: true}}."
        )

    def read_whole(config: Any, arguments: Arguments) -> Parts | None:
        """Only diffusers' context parallelism splits the parts one by one."""
        parts = LAYOUTS[twin].read(config, arguments)
        return parts and [torch.cat([part.cpu() for part in parts], 1)]

    return Layout(LAYOUTS[twin].layers, read_whole)


def _reaches_no_layer(key: str) -> str:
    return (
        f"dqc's `{key}` does not reach its layers, because another attention backend was chosen, or `ignore` covers "
        f"them all. Leave --diffusion-attention-backend out, or remove `{key}`."
    )
