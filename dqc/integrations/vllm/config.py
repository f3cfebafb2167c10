"""Which spec each of the server's layers gets: from a recipe, or from a dqc checkpoint's config."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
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
from dqc.errors import DqcError, suggest
from dqc.integrations.vllm.linear import DenseLinearMethod, DqcLinearMethod
from dqc.io.text import read_json_object
from dqc.planning import speedups
from dqc.planning.recipe import Recipe, RecipeLike
from dqc.planning.selection import decide_unseen
from dqc.quant_methods import QuantSpec

logger = logging.getLogger(__name__)


class DqcQuantizationConfig(VllmQuantizationConfig):
    """Takes a `recipe`, or a recipe's keys, or both. A dqc checkpoint's quantization_config gives a `StoredConfig`."""

    # Always False, so that vLLM-Omni builds the config anew from each denoiser's config.json that says True.
    is_checkpoint_dqc_serialized = False

    def __new__(cls, *recipe: Any, **keys: Any) -> DqcQuantizationConfig:
        return super().__new__(StoredConfig if "format_version" in keys else cls)

    def __init__(self, recipe: RecipeLike | None = None, backend: str | None = None, **keys: Any) -> None:
        super().__init__()
        keys.pop("quant_method", None)
        if recipe is None and "method" not in keys:
            raise DqcError(
                'The method dqc needs a recipe: {"method": "dqc", "recipe": "mxfp8"}. For a dqc checkpoint, name no '
                "quantization at all, and its own config is used."
            )
        self.recipe = Recipe.of(({} if recipe is None else Recipe.of(recipe).to_dict()) | keys)
        self.pin = parse_pin(backend)
        self._offered: list[str] = []
        specs = [setting.spec for setting in (self.recipe, *self.recipe.overrides.values())]
        if any(spec.is_calibrated for spec in specs if spec):
            raise DqcError("A server cannot calibrate. Run `dqc quantize` with this recipe, and serve its checkpoint.")
        if self.recipe.components:
            raise DqcError("A recipe's components mean nothing here. Give vLLM-Omni a config for each component.")
        _refuse_wide_steps(bool(self.recipe.wide_steps))
        speedups.refuse(self.recipe.to_dict(), "vLLM-Omni")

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

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return None
        count = len(getattr(layer, "output_partition_sizes", [None]))
        names = omni_names.checkpoint_names(prefix, count, self.packed_modules_mapping)
        specs = [self._spec_of(spellings) for spellings in names]
        if len({spec and spec.uncalibrated() for spec in specs}) > 1:
            parts = (f"{own[0]} is {spec.label if spec else 'dense'}" for own, spec in zip(names, specs, strict=True))
            raise DqcError(
                f"{', '.join(parts)}, but the server fuses them into {prefix}. Treat them alike; "
                "`dqc tune --fused` finds a recipe that does."
            )
        if specs[0] is None:
            return DenseLinearMethod(prefix)
        return DqcLinearMethod(
            prefix, list(filter(None, specs)), isinstance(self, StoredConfig), self.pin, self._loaded
        )

    def _spec_of(self, spellings: list[str]) -> QuantSpec | None:
        self._offered.append(spellings[0])
        return decide_unseen(self.recipe, spellings[0]).spec

    def _loaded(self) -> None:
        """Only a warning: the server offers no layer that it keeps dense, so a sound pattern may match nothing."""
        names, self._offered = self._offered, []
        for pattern in (*(self.recipe.include or ()), *self.recipe.ignore, *self.recipe.overrides) if names else ():
            if not any(fnmatchcase(prefix + name, pattern) for name in names for prefix in ("", "transformer.")):
                advice = suggest(pattern, names)
                logger.warning("The pattern %r matches no layer that the server lets dqc quantize.%s", pattern, advice)


class StoredConfig(DqcQuantizationConfig):
    def __init__(self, backend: str | None = None, **keys: Any) -> None:
        VllmQuantizationConfig.__init__(self)
        self.layers, self.pin = QuantizationConfig.parse(keys, Path("config.json")).layers, parse_pin(backend)
        _refuse_wide_steps(any(spec.wide_steps for spec in self.layers.values()))
        speedups.refuse(keys, "vLLM-Omni")

    def maybe_update_config(self, model_name: str, *unused: Any, **unused_keys: Any) -> None:
        kind = None
        with suppress(DqcError):  # A hub id. The load then fails later, at the first such layer.
            kind = read_json_object(Path(model_name, "transformer", "config.json")).get("_class_name")
        for pattern in omni_names.ALWAYS_DENSE.get(str(kind), ()):
            if any(fnmatchcase(name, pattern) for name in self.layers):
                raise DqcError(f"vLLM-Omni keeps {pattern} dense. Quantize the model again with --ignore '{pattern}'.")

    def _spec_of(self, spellings: Iterable[str]) -> QuantSpec | None:
        return next((self.layers[name] for name in spellings if name in self.layers), None)

    def _loaded(self) -> None:
        """A checkpoint has no patterns."""


# Omni offers FLUX's dual-stream blocks only to this class, whose checkpoints hold them quantized, as ours do.
INCConfig.register(StoredConfig)


def _refuse_wide_steps(has_them: bool) -> None:
    if has_them:
        raise DqcError("wide_steps follows a diffusers pipeline's scheduler, which this server lacks. Remove it.")
