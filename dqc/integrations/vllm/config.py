"""Which spec each of the server's layers gets: from a recipe, or from a dqc checkpoint's config."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig as VllmQuantizationConfig
from vllm.model_executor.layers.quantization.inc import INCConfig

from dqc.backends import parse_pin
from dqc.checkpoint.foreign import omni_names
from dqc.checkpoint.layout import COMPUTE_DTYPES, QuantizationConfig
from dqc.errors import DqcError
from dqc.integrations.servers import require_alike, require_servable
from dqc.integrations.vllm.linear import DqcLinearMethod, PlainLinearMethod
from dqc.models import structure
from dqc.models.patterns import Patterns
from dqc.planning.recipe import Recipe, RecipeLike
from dqc.planning.selection import decide_unseen, require_matches
from dqc.quant_methods import QuantSpec


class DqcQuantizationConfig(VllmQuantizationConfig):
    """Takes a `recipe`, or a recipe's keys, or both. A dqc checkpoint's quantization_config gives a `StoredConfig`."""

    # Always False, so that vLLM-Omni builds the config anew from each denoiser's config.json that says True.
    is_checkpoint_dqc_serialized = False
    # Whether `omni.extend_loader` has run in this process.
    is_loader_extended = False

    def __new__(cls, *recipe: Any, **keys: Any) -> DqcQuantizationConfig:
        return super().__new__(StoredConfig if "format_version" in keys else cls)

    def __init__(self, recipe: RecipeLike | None = None, backend: str | None = None, **keys: Any) -> None:
        super().__init__()
        keys.pop("quant_method", None)
        if recipe is None and "method" not in keys:
            raise DqcError(
                "The method dqc needs a recipe, which --quantization cannot give. Pass --diffusion-quantization-config "
                """'{"method": "dqc", "recipe": "int8"}' instead. For a dqc checkpoint, pass neither flag."""
            )
        self.recipe = Recipe.of(({} if recipe is None else Recipe.of(recipe).to_dict()) | keys)
        self.pin = parse_pin(backend)
        # Of the layers that the server has asked about.
        self._offered: set[str] = set()
        require_servable(self.recipe)
        _refuse_what_needs_steps(bool(self.recipe.wide_steps), self.recipe.speedups)
        self.has_attention = self.recipe.attention != "none"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> DqcQuantizationConfig:
        return cls(**config)

    @classmethod
    def get_name(cls) -> Any:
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

    def maybe_update_config(self, model_name: str, *unused: Any, **unused_keys: Any) -> None:
        """Called before the model is built. Without the plugin, codes could pass for weights, and typos unseen."""
        if "vllm_omni" in sys.modules and not self.is_loader_extended:
            raise DqcError(
                "dqc's plugin for vLLM-Omni's loader is not active. Install dqc again, beside vLLM-Omni 0.32, and if "
                "you set VLLM_PLUGINS, list dqc in it."
            )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return None
        count = len(getattr(layer, "output_partition_sizes", [None]))
        names = omni_names.checkpoint_names(prefix, count, self.packed_modules_mapping)
        specs = [self._spec_of(spellings) for spellings in names]
        require_alike(prefix, [spellings[0] for spellings in names], specs)
        if specs[0] is None:
            return PlainLinearMethod(prefix)
        is_stored = isinstance(self, StoredConfig)
        return DqcLinearMethod(prefix, list(chain(*names)), list(filter(None, specs)), is_stored, self.pin)

    def attention_of(self, name: str) -> str:
        self._offered.add(name)
        is_ignored = Patterns(self.recipe.ignore).matching("transformer", name)
        return "none" if is_ignored or not structure.NUMBERED_BLOCK.search(name) else self.recipe.attention

    def _spec_of(self, spellings: list[str]) -> QuantSpec | None:
        self._offered.add(spellings[0])
        return decide_unseen(self.recipe, spellings[0]).spec

    def check_patterns(self, tensor_names: Iterable[str]) -> None:
        """Against the checkpoint's layers too, since the server does not offer all of them."""
        layers = self._offered | {name.removesuffix(".weight") for name in tensor_names}
        patterns = *(self.recipe.include or ()), *self.recipe.ignore, *self.recipe.overrides
        require_matches(patterns, {"transformer": layers})


class StoredConfig(DqcQuantizationConfig):
    # Under offloading, Omni then loads on the CPU, instead of putting the whole model on the GPU to quantize it.
    is_checkpoint_quantized = True

    def __init__(self, backend: str | None = None, **keys: Any) -> None:
        VllmQuantizationConfig.__init__(self)
        stored = QuantizationConfig.parse(keys | {"quant_method": "dqc"}, Path("config.json"))  # Omni takes it out.
        self.layers, self.attention, self.pin = stored.layers, stored.speedups.get("attention", {}), parse_pin(backend)
        self.has_attention = bool(self.attention)
        _refuse_what_needs_steps(any(spec.wide_steps for spec in self.layers.values()), stored.speedups)

    def attention_of(self, name: str) -> str:
        return self.attention.get(name, "none")

    def _spec_of(self, spellings: Iterable[str]) -> QuantSpec | None:
        return next((self.layers[name] for name in spellings if name in self.layers), None)

    def check_patterns(self, tensor_names: Iterable[str]) -> None:
        """A checkpoint has no patterns."""


# Omni offers FLUX's dual-stream blocks only to this class, whose checkpoints hold them quantized, as ours do.
INCConfig.register(StoredConfig)


def _refuse_what_needs_steps(has_wide_steps: bool, speedups: Mapping[str, Any]) -> None:
    if has_wide_steps:
        raise DqcError("wide_steps follows a diffusers pipeline's scheduler, which this server lacks. Remove it.")
    for key, setting in speedups.items():
        if setting and key != "attention":
            raise DqcError(
                f"dqc runs {key} in diffusers, and not in vLLM-Omni. Remove it. To skip steps, use Omni's own "
                "--cache-backend."
            )
