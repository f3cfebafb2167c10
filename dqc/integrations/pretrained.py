"""Make `from_pretrained` and `save_pretrained`, in diffusers and transformers, speak dqc.

Each library's quantizer interface has a loader of its own, which rounds FP32 scales and fills missing ones with
noise. So the config class registered here only interrupts that loader, as soon as it meets dqc, and the
call is finished by the one loader that `dqc.load` uses. Calls that do not involve dqc are untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, NoReturn

import diffusers
import transformers
from diffusers.quantizers import auto as diffusers_registry
from diffusers.quantizers.quantization_config import QuantizationConfigMixin as DiffusersConfig
from torch import nn
from transformers.quantizers import auto as transformers_registry
from transformers.utils.quantization_config import QuantizationConfigMixin as TransformersConfig

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.layout import parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.save import save_as_pretrained
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.io.sizes import parse_bytes
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory
from dqc.planning import convert
from dqc.planning.recipe import Recipe, RecipeLike

HUB_ARGUMENTS = ("revision", "variant", "subfolder", "token", "local_files_only", "cache_dir")
# dqc's loader behaves as these ask anyway.
IMPLIED = ("use_safetensors", "low_cpu_mem_usage", "disable_mmap", "offload_state_dict")


class _Method(StrEnum):
    DQC = "dqc"


class DqcConfig(DiffusersConfig, TransformersConfig):
    """A `quantization_config` for `from_pretrained`: `DqcConfig("fp8")`, or a recipe's keys as keywords."""

    def __init__(self, recipe: RecipeLike | None = None, backend: str | None = None, **keys: Any) -> None:
        if recipe is not None and keys:
            raise DqcError("DqcConfig takes a recipe or a recipe's keys, not both.")
        self.quant_method = _Method.DQC
        self.recipe, self.backend = Recipe.of(keys if recipe is None else recipe).to_dict(), backend

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> NoReturn:
        raise _TakeOverError("This model needs dqc's loader. Open it with dqc.load.")

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _TakeOverError(Exception):
    """Raised inside a library's loader when it parses a dqc checkpoint's config."""


def register() -> None:
    """Let `from_pretrained` open dqc checkpoints and take a `DqcConfig`, and `save_pretrained` write them."""
    if "dqc" in diffusers_registry.AUTO_QUANTIZATION_CONFIG_MAPPING:
        return
    for registry, base in (
        (diffusers_registry, diffusers.ModelMixin),
        (transformers_registry, transformers.PreTrainedModel),
    ):
        registry.AUTO_QUANTIZATION_CONFIG_MAPPING["dqc"] = DqcConfig
        base.from_pretrained = classmethod(_loading(base.from_pretrained.__func__))
        base.save_pretrained = _saving(base.save_pretrained)


def _loading(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("quantization_config"), DqcConfig):
            try:
                return original(cls, pretrained_model_name_or_path, *args, **kwargs)
            except _TakeOverError:
                pass
        return _load(cls, pretrained_model_name_or_path, {k: v for k, v in kwargs.items() if v is not None})

    return from_pretrained


def _load(model_class: type, name: Any, given: dict[str, Any]) -> nn.Module:
    config, device_map = given.pop("quantization_config", None), given.pop("device_map", "cpu")
    dtype = given.pop("dtype", given.pop("torch_dtype", "auto"))
    options = HubOptions(**{key: given.pop(key) for key in HUB_ARGUMENTS if key in given})
    if config is not None and not isinstance(config, DqcConfig):
        raise DqcError(f"{name} is already quantized by dqc. Leave quantization_config out.")
    if unknown := [key for key, value in given.items() if value and key not in IMPLIED and not key.startswith("_")]:
        raise DqcError(f"A model that dqc loads cannot take {', '.join(unknown)}. Leave that out.")
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) > 1 or devices & {"auto", "balanced", "sequential", "disk"}:
        raise DqcError("dqc loads a model onto one device. Name it in device_map, and offload after loading.")
    source = Source.open(name, options, model_class=model_class)
    load_plan = LoadPlan.of(
        source, config and Recipe.of(config.recipe), None if dtype == "auto" else parse_dtype(dtype)
    )
    device = parse_device(devices.pop())
    return load_into_memory(load_plan, device, parse_pin(config and config.backend))


def _saving(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(self: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not convert.quant_layers(self):
            return original(self, save_directory, *args, **kwargs)
        if args or kwargs.get("variant") or kwargs.get("push_to_hub") or kwargs.get("safe_serialization") is False:
            raise DqcError("A model that dqc quantized is saved as plain safetensors: no variant, pickle or upload.")
        if kwargs.get("is_main_process", True):
            save_as_pretrained(self, Path(save_directory), parse_bytes(str(kwargs.get("max_shard_size") or "5GB")))
        return None

    return save_pretrained
