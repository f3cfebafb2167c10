"""What dqc adds to vLLM-Omni's loader.

Omni asks a quantization method only about the layers that its own models offer, reads every other tensor as a plain
weight, and never shows it the pipeline. It has no public hook for those, so three of its functions are wrapped. Loads
that involve nothing of dqc's pass through unchanged.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.models import utils as omni_models
from vllm_omni.quantization.component_config import ComponentQuantizationConfig

from dqc.errors import DqcError
from dqc.integrations import pretrained
from dqc.integrations.vllm.attention import select_backend
from dqc.integrations.vllm.autoencoders import serve_autoencoders
from dqc.integrations.vllm.config import DenoisersConfig, DqcQuantizationConfig, StoredConfig
from dqc.integrations.vllm.speedups import ATTENTION_KEYS, apply_speedups
from dqc.integrations.vllm.weights import NamedTensors, as_the_server_takes_them, checkpoints_of
from dqc.models.components import is_denoiser
from dqc.planning.recipe import Recipe
from dqc.planning.selection import decide_unseen

logger = logging.getLogger(__name__)

# The attribute of a loader that lists what it has read.
TENSOR_NAMES = "_dqc_tensor_names"


def extend_loader() -> None:
    loader = DiffusersPipelineLoader
    if DqcQuantizationConfig.is_loader_extended:
        return
    plain_read, plain_load = getattr(loader, "_get_weights_iterator", None), loader.load_model
    plain_replace = getattr(omni_models, "replace_linear_class", None)
    if plain_read is None or plain_replace is None or "source" not in inspect.signature(plain_read).parameters:
        logger.warning("dqc does not know this vLLM-Omni's loader, so it will refuse to quantize with it.")
        return

    @functools.wraps(plain_read)
    def read(self: Any, source: Any, model: nn.Module | None = None) -> NamedTensors:
        names = vars(self).setdefault(TENSOR_NAMES, [])
        for name, tensor in as_the_server_takes_them(plain_read(self, source, model), source, model):
            names.append(name.removeprefix(source.prefix))
            yield name, tensor

    @functools.wraps(plain_replace)
    def replace_linear(linear: nn.Linear, style: str = "replicate", quant_config: Any = None, **keys: Any) -> nn.Module:
        """Omni offers a text encoder's layers here, under names that do not tell them from a denoiser's."""
        is_for_denoisers = isinstance(quant_config, DenoisersConfig | StoredConfig)
        return plain_replace(linear, style, None if is_for_denoisers else quant_config, **keys)

    @functools.wraps(plain_load)
    def load_model(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        pretrained.register()  # Omni leaves most text encoders and autoencoders to `from_pretrained`.
        config = _settle_config(self)
        pipeline = plain_load(self, *args, **kwargs)
        _finish(pipeline, self.od_config, config, vars(self).pop(TENSOR_NAMES, []))
        return pipeline

    loader._get_weights_iterator, loader.load_model = read, load_model
    omni_models.replace_linear_class = replace_linear
    DqcQuantizationConfig.is_loader_extended = True


def _settle_config(loader: Any) -> DqcQuantizationConfig | None:
    """Before the pipeline is built. None if neither a flag nor the denoiser's checkpoint names dqc."""
    options, config = loader.od_config, loader.quant_config
    if is_by_component := isinstance(config, ComponentQuantizationConfig):
        config = _denoisers_entry(config)
    if not isinstance(config, DqcQuantizationConfig):
        return None
    _refuse_what_cannot_work(options)
    stored, settings = options.tf_model_config.quant_config, config.recipe.speedups
    if isinstance(stored, StoredConfig):
        config.require_weights_kept()
        options.quantization_config, settings = None, stored.speedups | settings
        options.set_tf_model_config(options.tf_model_config)
    elif not is_by_component:
        config = options.quantization_config = DenoisersConfig.of(config)
    loader.quant_config, config.has_pipeline = options.quantization_config, True
    if any(map(settings.get, ATTENTION_KEYS)):
        select_backend(options)
    return config


def _denoisers_entry(configs: Any) -> Any:
    main = configs.resolve("transformer")
    for entry in (*configs.component_configs.values(), configs.default_config):
        if isinstance(entry, DqcQuantizationConfig) and entry is not main and entry.pipeline_keys:
            raise DqcError(f"dqc reads {entry.pipeline_keys[0]} only from the entry `transformer`. Move it there.")
    return main


def _finish(pipeline: nn.Module, options: Any, config: DqcQuantizationConfig | None, tensor_names: list[str]) -> None:
    checkpoints = checkpoints_of(pipeline)
    denoisers = {name: model for name, model in pipeline.named_children() if is_denoiser(name, model)}
    autoencoders = serve_autoencoders(pipeline, options, checkpoints, config)
    if config and tensor_names:
        config.check_patterns(tensor_names, denoisers, autoencoders)
    if isinstance(config, DenoisersConfig):
        _warn_of_layers_not_offered(config.recipe, denoisers)
    apply_speedups(pipeline, options, denoisers, checkpoints, config)


def _warn_of_layers_not_offered(recipe: Recipe, denoisers: Mapping[str, nn.Module]) -> None:
    for component, model in denoisers.items():
        modules = model.named_modules()
        plain = [name for name, layer in modules if isinstance(layer, LinearBase) and layer.quant_config is None]
        if kept := [name for name in plain if decide_unseen(recipe, name).spec]:
            logger.warning(
                "vLLM-Omni keeps %d layers of the %s unquantized, such as %s, so they save no memory here.",
                *(len(kept), component, kept[0]),
            )


def _refuse_what_cannot_work(options: Any) -> None:
    if options.parallel_config.use_hsdp:
        raise DqcError(
            "--use-hsdp replicates integer parameters, so it would shard none of dqc's weights. "
            "Use --tensor-parallel-size instead."
        )
    if options.lora_path and str(getattr(options.lora_backend, "value", options.lora_backend)) == "distill":
        raise DqcError(
            "--lora-backend distill adds the LoRA to the weights, which dqc has quantized by then. Merge it first, "
            "with `dqc quantize --lora FILE`, and serve that checkpoint; or use --lora-backend peft."
        )
