"""Which spec each of the server's layers gets: from a recipe, or from a dqc checkpoint's config."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from itertools import chain, product
from pathlib import Path
from typing import Any, Self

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
from dqc.models.components import Kind, kind_by_name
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
    # Whether that loader has taken this config, and so applies what lies beyond the linear layers.
    has_pipeline = False

    def __new__(cls, *recipe: Any, **keys: Any) -> Self:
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
        _require_servable(self.recipe)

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
        if (keys := self.pipeline_keys) and not self.has_pipeline:
            raise DqcError(f"{keys[0]} is for vLLM-Omni's diffusion pipelines, and this model is none. Remove it.")

    @property
    def pipeline_keys(self) -> list[str]:
        """The recipe's that a linear layer cannot carry out by itself."""
        settings = self.recipe.speedups | {"wide_steps": self.recipe.wide_steps, "components": self.recipe.components}
        return [key for key, setting in settings.items() if setting]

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

    def _spec_of(self, spellings: list[str]) -> QuantSpec | None:
        self._offered.add(spellings[0])
        return decide_unseen(self.recipe, spellings[0]).spec

    def require_weights_kept(self) -> None:
        """Of a model that is a dqc checkpoint."""
        if self.recipe.spec or self.recipe.overrides:
            raise DqcError(
                "dqc has quantized this model already. Leave --diffusion-quantization-config out, or give it a recipe "
                "with the method none and only speed-ups."
            )

    def check_patterns(
        self, tensor_names: Iterable[str], denoisers: Mapping[str, nn.Module], others: Mapping[str, nn.Module]
    ) -> None:
        """Against the checkpoint's layers too, since the server does not offer all of them."""
        stored = self._offered | {name.removesuffix(".weight") for name in tensor_names}
        layers = stored | {name for model in denoisers.values() for name, _ in model.named_modules()}
        patterns = *(self.recipe.include or ()), *self.recipe.overrides
        require_matches(patterns, {"transformer": layers})
        listed = {component: dict(model.named_modules()) for component, model in others.items()}
        require_matches(self.recipe.ignore, {"transformer": layers, **listed})
        matcher = Patterns((*patterns, *self.recipe.ignore))
        for component, name in product(denoisers, sorted(self._offered)):
            if uneven := {*matcher.matching(component, name)} ^ {*matcher.matching("transformer", name)}:
                raise DqcError(
                    f"The pattern {min(uneven)!r} tells the denoisers apart, which the server cannot. "
                    "Run `dqc quantize` with this recipe, and serve its checkpoint."
                )


class DenoisersConfig(DqcQuantizationConfig):
    """A recipe for a whole pipeline. As in `dqc.load`, its method is for the denoisers alone."""

    @classmethod
    def of(cls, config: DqcQuantizationConfig) -> DenoisersConfig:
        narrowed = cls(config.recipe)
        narrowed.pin = config.pin
        return narrowed

    def _spec_of(self, spellings: list[str]) -> QuantSpec | None:
        is_of_text = kind_by_name(spellings[0].partition(".")[0]) is Kind.TEXT_ENCODER
        return None if is_of_text else super()._spec_of(spellings)


class StoredConfig(DqcQuantizationConfig):
    # Under offloading, Omni then loads on the CPU, instead of putting the whole model on the GPU to quantize it.
    is_checkpoint_quantized = True

    def __init__(self, backend: str | None = None, **keys: Any) -> None:
        super().__init__("none", backend)
        stored = QuantizationConfig.parse(keys | {"quant_method": "dqc"}, Path("config.json"))  # Omni takes it out.
        self.layers, self.speedups = stored.layers, stored.speedups

    def _spec_of(self, spellings: Iterable[str]) -> QuantSpec | None:
        return next((self.layers[name] for name in spellings if name in self.layers), None)


# Omni offers FLUX's dual-stream blocks, and the modulation, only to this class. dqc quantizes those too.
INCConfig.register(DenoisersConfig)
INCConfig.register(StoredConfig)


def _require_servable(recipe: Recipe) -> None:
    """Omni builds its autoencoders as diffusers does, so of all components dqc can quantize those alone."""
    others = {name: part for name, part in recipe.components.items() if kind_by_name(name) is not Kind.AUTOENCODER}
    for part in (recipe.model_copy(update={"components": others}), *recipe.components.values()):
        require_servable(part)
