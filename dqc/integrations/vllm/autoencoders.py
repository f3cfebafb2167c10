"""The fast decoder in vLLM-Omni, whose autoencoders are diffusers' own classes, or subclasses of them."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn
from vllm_omni.diffusion.distributed.autoencoders import wan_vae_fastpath

from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.integrations.vllm.config import DqcQuantizationConfig
from dqc.layers import quant_layers
from dqc.loading.casts import cast_between_components
from dqc.loading.in_place import quantize_in_place
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory
from dqc.models.components import is_autoencoder
from dqc.models.patterns import Patterns
from dqc.planning import convert
from dqc.planning.recipe import Recipe
from dqc.speedups import apply_states, states_of


def serve_autoencoders(
    pipeline: nn.Module, options: Any, checkpoints: Mapping[str, Source], config: DqcQuantizationConfig | None
) -> dict[str, nn.Module]:
    """Give each what its checkpoint or the recipe says, and return them all."""
    models = {name: model for name, model in pipeline.named_children() if is_autoencoder(name, model)}
    asked, pin = (config.recipe.components, config.pin) if config else ({}, ())
    if missing := asked.keys() - models.keys():
        raise DqcError(f"vLLM-Omni's {type(pipeline).__name__} has no {min(missing)}. Remove it from `components`.")
    for name, model in models.items():
        if not (name in asked or name in checkpoints or quant_layers(model) or states_of(model)):
            continue
        _leave_layers_to_dqc(model, options)
        pipeline_of_one = SimpleNamespace(components={name: model})
        if name in checkpoints:
            _restore(model, checkpoints[name], pin)
        if config and name in asked:
            quantize_in_place(pipeline_of_one, _part(config.recipe, name, model), pin, None)
        if model.dtype != options.dtype:  # A checkpoint's keeps the dtype that it was saved in.
            cast_between_components(pipeline_of_one)
    return models


def _leave_layers_to_dqc(model: nn.Module, options: Any) -> None:
    """Omni's own kernels for Wan's autoencoder read the weights, and call no layer."""
    if options.parallel_config.vae_parallel_mode.startswith("spatial_shard"):
        raise DqcError("Spatial sharding replaces the convolutions that dqc runs. Use --vae-parallel-mode tile.")
    wan_vae_fastpath.uninstall_wan_vae_fastpath(model)
    wan_vae_fastpath.uninstall_wan_vae_encoder_fastpath(model)


def _restore(model: Any, checkpoint: Source, pin: tuple[str, ...]) -> None:
    """Omni's loader took this model's weights dequantized."""
    loaded = load_into_memory(LoadPlan.of(checkpoint, None, model.dtype), model.device, pin)
    for name, layer in quant_layers(loaded).items():
        convert.place(model, name, layer)
    apply_states(model, states_of(loaded))


def _part(recipe: Recipe, component: str, model: nn.Module) -> Recipe:
    """All that the recipe says of this component."""
    patterns = Patterns(recipe.ignore)
    ignored = {pattern for name, _ in model.named_modules() for pattern in patterns.matching(component, name)}
    activations = "none" if recipe.activations == "none" else None
    components = {component: recipe.components[component]}
    return Recipe(method="none", activations=activations, ignore=tuple(sorted(ignored)), components=components)
