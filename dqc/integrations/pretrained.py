"""Make `from_pretrained`, `from_single_file` and `save_pretrained`, in diffusers and transformers, speak dqc.

A call that involves dqc is finished by the one loader that `dqc.load` uses, and saved by the writer of `dqc.save`.
Other calls are untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import transformers
from diffusers.loaders import FromOriginalModelMixin, FromSingleFileMixin
from diffusers.quantizers import auto as diffusers_registry
from torch import nn
from transformers.quantizers import auto as transformers_registry

from dqc.backends import parse_pin
from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, QuantizationConfig, parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.save import save_as_pretrained
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.integrations import quantizer
from dqc.integrations.device_map import load_onto
from dqc.integrations.quantizer import DqcConfig, TakeOverError
from dqc.io.sizes import parse_bytes
from dqc.loading.load_plan import LoadPlan, skeleton
from dqc.models.components import ALONE
from dqc.planning.recipe import Recipe

HUB_ARGUMENTS = ("revision", "variant", "subfolder", "token", "local_files_only", "cache_dir")
# dqc's loader behaves as these ask anyway.
IMPLIED = ("use_safetensors", "low_cpu_mem_usage", "disable_mmap", "offload_state_dict", "trust_remote_code")
# transformers' choices of kernel, which a model takes after it is loaded too.
IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
PLACEMENT = ("device_map", "max_memory", "offload_folder")


def register() -> None:
    """Let `from_pretrained` open dqc checkpoints, `save_pretrained` write them, and the loaders take a `DqcConfig`."""
    if "dqc" in diffusers_registry.AUTO_QUANTIZATION_CONFIG_MAPPING:
        return
    for registry, base, quantizer_class in (
        (diffusers_registry, diffusers.ModelMixin, quantizer.QuantizerForDiffusers),
        (transformers_registry, transformers.PreTrainedModel, quantizer.QuantizerForTransformers),
    ):
        registry.AUTO_QUANTIZATION_CONFIG_MAPPING["dqc"] = DqcConfig
        registry.AUTO_QUANTIZER_MAPPING["dqc"] = quantizer_class
        base.from_pretrained = classmethod(_loading(base.from_pretrained.__func__))
        base.save_pretrained = _saving(base.save_pretrained)
    for mixin in (FromOriginalModelMixin, FromSingleFileMixin):
        mixin.from_single_file = classmethod(_loading_one_file(mixin.from_single_file.__func__))


def _loading(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("quantization_config"), DqcConfig):
            try:
                return original(cls, pretrained_model_name_or_path, *args, **kwargs)
            except TakeOverError:
                pass
        if args:
            raise DqcError("A model that dqc loads takes keyword arguments only.")
        return _load(cls, pretrained_model_name_or_path, kwargs)

    return from_pretrained


def _loading_one_file(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_single_file(cls: type, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("quantization_config")
        if issubclass(cls, diffusers.DiffusionPipeline) and _asks_for_dqc(config):  # diffusers would drop it.
            raise DqcError("A pipeline's from_single_file quantizes nothing. Call dqc.load(FILE, RECIPE, config=...).")
        if not isinstance(config, DqcConfig):
            return original(cls, *args, **kwargs)
        file = args[0] if args else kwargs.pop("pretrained_model_link_or_path_or_dict", None)
        if not isinstance(file, str | Path) or not Path(file).expanduser().is_file():
            raise DqcError("With a DqcConfig, from_single_file takes a file on this machine. Download or save it.")
        if device := kwargs.pop("device", None):
            kwargs.setdefault("device_map", device)
        return _load(cls, file, kwargs)

    return from_single_file


def _asks_for_dqc(config: Any) -> bool:
    parts = (config, *(getattr(config, "quant_mapping", None) or {}).values())
    return getattr(config, "quant_backend", None) == "dqc" or any(isinstance(part, DqcConfig) for part in parts)


def _load(model_class: type, name: Any, arguments: dict[str, Any]) -> nn.Module:
    given = {key: value for key, value in arguments.items() if value is not None}
    config, placement = given.pop("quantization_config", None), [given.pop(key, None) for key in PLACEMENT]
    if isinstance(config, dict) and config.get("quant_method") == "dqc":
        config = DqcConfig.from_dict(config)
    if isinstance(config, quantizer.CheckpointConfig):
        raise DqcError("That quantization_config describes a checkpoint. Pass dqc.DqcConfig(RECIPE), or leave it out.")
    dtype = given.pop("dtype", given.pop("torch_dtype", "auto"))
    # transformers' Auto classes pass the config that they read, with the caller's changes in it.
    parsed = given.pop("config") if isinstance(given.get("config"), transformers.PreTrainedConfig) else None
    kernels = {key: given.pop(key, getattr(parsed, f"_{key}", None)) for key in IMPLEMENTATIONS}
    if not given.pop("adapter_kwargs", {}).keys() <= {"revision", "token"}:
        raise DqcError(f"dqc does not load the adapter in {name}. Load its base model, then call load_adapter.")
    hub_keys = (*HUB_ARGUMENTS, *(["config"] if Path(name).expanduser().is_file() else []))
    options = HubOptions(**{key: given.pop(key) for key in hub_keys if key in given})
    if config is not None and not isinstance(config, DqcConfig):
        raise DqcError(f"{name} is already quantized by dqc. Leave quantization_config out.")
    if unknown := [key for key, value in given.items() if value and key not in IMPLIED and not key.startswith("_")]:
        raise DqcError(f"A model that dqc loads cannot take {', '.join(unknown)}. Leave that out.")
    source = _with_config(open_source(name, options, model_class=model_class), parsed)
    load_plan = LoadPlan.of(source, _recipe_of(config, source), None if dtype == "auto" else parse_dtype(dtype))
    model = load_onto(load_plan, parse_pin(config and config.backend), *placement)
    quantizer.attach(model, config)
    for key, kernel in kernels.items():
        if kernel:
            getattr(model, f"set_{key}")(kernel)
    return model


def _recipe_of(config: DqcConfig | None, source: Source) -> Recipe | None:
    if config is None:
        return None
    if not config.modules_to_not_convert:
        return Recipe.of(config.recipe)
    return config.recipe_for(skeleton(source.models[ALONE], source.dtype))


def _with_config(source: Source, parsed: Any) -> Source:
    if parsed is None:
        return source
    return replace(source, models={name: replace(one, config=parsed.to_dict()) for name, one in source.models.items()})


def _saving(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(self: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if QuantizationConfig.of(self) is None:
            if quantizer.has_entry(self):
                quantizer.detach(self)
            return original(self, save_directory, *args, **kwargs)
        is_variant = kwargs.get("variant") not in (None, TRANSFORMERS_VARIANT)
        if args or is_variant or kwargs.get("push_to_hub") or kwargs.get("safe_serialization") is False:
            raise DqcError("A model that dqc quantized is saved as plain safetensors: no variant, pickle or upload.")
        if kwargs.get("is_main_process", True):
            save_as_pretrained(self, Path(save_directory), parse_bytes(str(kwargs.get("max_shard_size") or "5GB")))
        return None

    return save_pretrained
