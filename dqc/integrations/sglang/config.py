"""What SGLang's flags ask of dqc, and the config that stands for dqc while SGLang builds a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.linear import LinearBase
from sglang.multimodal_gen.runtime.layers.quantization import QuantizationConfig
from torch import nn

from dqc.checkpoint.layout import COMPUTE_DTYPES
from dqc.errors import DqcError
from dqc.integrations.servers import require_servable
from dqc.integrations.sglang.layers import UndecidedMethod
from dqc.planning.recipe import Recipe


class DqcQuantizationConfig(QuantizationConfig):
    """It decides nothing, since the names that SGLang gives it are not the checkpoint's. The loader does, later."""

    supports_fsdp = False
    supports_quantized_cpu_load = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> DqcQuantizationConfig:
        return cls()

    @classmethod
    def get_name(cls) -> str:
        return "dqc"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(COMPUTE_DTYPES.values())

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: nn.Module, prefix: str) -> UndecidedMethod | None:
        return UndecidedMethod() if isinstance(layer, LinearBase) else None


def names_dqc(quantization: str | None) -> bool:
    """The flag is `dqc`, or `dqc:RECIPE`."""
    return (quantization or "").partition(":")[0] == "dqc"


def config_class(original: Callable[[str], type], quantization: str) -> type:
    return DqcQuantizationConfig if names_dqc(quantization) else original(quantization)


def recipe_of(server_args: Any, is_checkpoint: bool) -> Recipe | None:
    """None serves a dqc checkpoint as it is."""
    _refuse_other_flags(server_args)
    if not (recipe_text := (server_args.quantization or "").partition(":")[2]):
        if is_checkpoint:
            return None
        raise DqcError(
            "--quantization dqc needs a recipe, since this model is no dqc checkpoint. Write a method or a file after "
            "a colon: --quantization dqc:int8, or dqc:recipe.yaml."
        )
    recipe = Recipe.of(recipe_text)
    require_servable(recipe)
    return recipe


def _refuse_other_flags(server_args: Any) -> None:
    if server_args.quantization and not names_dqc(server_args.quantization):
        raise DqcError(f"dqc has quantized this model already. Leave --quantization {server_args.quantization} out.")
    if server_args.quantization_ignored_layers:
        raise DqcError("dqc does not read --quantization-ignored-layers. List those under `ignore` in the recipe.")
    if server_args.transformer_weights_path:
        raise DqcError("dqc reads a model's weights with its config. Name their folder with --transformer-path.")
    if server_args.pp_size > 1:
        raise DqcError("dqc does not split a model by --pp-size. Use --tp-size or --ulysses-degree.")
