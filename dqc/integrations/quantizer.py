"""dqc in the quantizer interface of diffusers and transformers: the config, and what a model that has one can do.

That interface also loads, but it reads whole shards, rounds FP32 scales and fills missing ones with noise. So the
quantizer interrupts it before it reads a weight, and `pretrained` finishes the call with dqc's own loader.
"""

from __future__ import annotations

import glob
from collections.abc import Collection, Sequence
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any, NoReturn

import diffusers
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin as DiffusersConfig
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin as TransformersConfig

from dqc.checkpoint.configs import StandIn
from dqc.checkpoint.layout import QuantizationConfig
from dqc.errors import DqcError, suggest
from dqc.layers import quant_layers
from dqc.layers.folded import folded_layers
from dqc.loading.dequantize import dequantize_in_place
from dqc.models.classes import CONFIG_KEY
from dqc.models.inventory import weighted_layers
from dqc.planning.recipe import Recipe, RecipeLike

DTYPE_KEY = "_pre_quantization_dtype"


class _Method(StrEnum):
    DQC = "dqc"


class TakeOverError(Exception):
    """Raised inside a library's loader when it meets dqc."""


class DqcConfig(DiffusersConfig, TransformersConfig):
    """A `quantization_config` for `from_pretrained`: `DqcConfig("fp8")`, or a recipe's keys as keywords.

    `modules_to_not_convert` adds to the recipe's `ignore`. Each is a module's name, or the end of one, as in "to_q".
    """

    def __init__(
        self,
        recipe: RecipeLike | None = None,
        backend: str | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
        **keys: Any,
    ) -> None:
        if recipe is not None and keys:
            raise DqcError("DqcConfig takes a recipe or a recipe's keys, not both.")
        self.quant_method = _Method.DQC
        self.recipe, self.backend = Recipe.of(keys if recipe is None else recipe).to_dict(), backend
        names = [modules_to_not_convert] if isinstance(modules_to_not_convert, str) else modules_to_not_convert
        self.modules_to_not_convert = list(names or ())

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **options: Any) -> Any:
        """From `to_dict`, or from a checkpoint's config.json."""
        keys = {key: value for key, value in config_dict.items() if key != "quant_method"}
        config = CheckpointConfig(**keys) if "layers" in keys or "format_version" in keys else cls(**keys)
        unused = config.update(**options)
        return (config, unused) if return_unused_kwargs else config

    def to_diff_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self.to_dict().items() if value}

    def recipe_for(self, model: nn.Module) -> Recipe:
        """`model` may be on `meta`."""
        recipe, modules = Recipe.of(self.recipe), dict(model.named_modules()) | dict(weighted_layers(model))
        layers = [name for name, _ in weighted_layers(model)]
        patterns = [pattern for name in self.modules_to_not_convert for pattern in _patterns(name, modules, layers)]
        return recipe.with_keys(ignore=[*recipe.ignore, *patterns])


class CheckpointConfig(DiffusersConfig, TransformersConfig):
    """The entry in a checkpoint's config.json, which lists what each layer holds."""

    def __init__(self, /, **entry: Any) -> None:
        self.__dict__ = entry | {"quant_method": _Method.DQC}

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


def _patterns(name: str, modules: Collection[str], layers: Collection[str]) -> list[str]:
    """For the layers that are, or lie in, a module whose name ends so. A recipe refuses a pattern that matches none."""
    ending = f"*{glob.escape(name)}"
    if not any(module.endswith(name) for module in modules):
        known = {module.rpartition(".")[2] for module in modules}
        raise DqcError(f"modules_to_not_convert has {name!r}, and no module's name ends so.{suggest(name, known)}")
    return [pattern for pattern in (ending, f"{ending}.*") if any(fnmatchcase(layer, pattern) for layer in layers)]


class _Quantizer:
    """What the two libraries' interfaces have in common."""

    is_trainable = True  # Adapters are: gradients pass through a quantized layer.
    is_compileable = True

    def validate_environment(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TakeOverError("This model needs dqc's loader. Open it with dqc.load.")

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> nn.Module:
        dequantize_in_place(model)
        detach(model)
        return model.to(dtype) if dtype else model


class QuantizerForDiffusers(_Quantizer, DiffusersQuantizer):
    is_serializable = True

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> NoReturn:
        self.validate_environment()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model.register_to_config(**{CONFIG_KEY: self.quantization_config, DTYPE_KEY: kwargs["dtype"]})


class QuantizerForTransformers(_Quantizer, HfQuantizer):
    def is_serializable(self) -> bool:
        return True


def attach(model: Any, config: DqcConfig | None) -> None:
    """As the libraries' loaders do. `config` is None for a checkpoint.

    `is_quantized` stays unset: its main effect is to forbid casts, which dqc's layers survive.
    """
    if (quantization := QuantizationConfig.of(model)) is None:
        return
    described = config or CheckpointConfig(**quantization.to_dict())
    if isinstance(model, diffusers.ModelMixin):
        model.hf_quantizer = QuantizerForDiffusers(described, pre_quantized=config is None)
        model.hf_quantizer.postprocess_model(model, dtype=quantization.dtype)
    else:
        model.hf_quantizer = QuantizerForTransformers(described, pre_quantized=config is None)
        setattr(model.config, CONFIG_KEY, described)
    model.quantization_method = _Method.DQC
    model.num_parameters = ParameterCount(model)


def detach(model: Any) -> None:
    """Also for a model that was built from a quantized one's config, and so has its entry."""
    for name in ("hf_quantizer", "quantization_method", "num_parameters"):
        vars(model).pop(name, None)
    if isinstance(model, diffusers.ModelMixin):  # It has no public way to take a key out.
        kept = {key: value for key, value in model.config.items() if key not in (CONFIG_KEY, DTYPE_KEY)}
        model._internal_dict = FrozenDict(kept)
    else:
        vars(model.config).pop(CONFIG_KEY, None)


def has_entry(model: Any) -> bool:
    """Whether its config names dqc."""
    entry = getattr(model.config, CONFIG_KEY, None)
    method = entry.get("quant_method") if isinstance(entry, dict) else getattr(entry, "quant_method", None)
    return method == _Method.DQC


class ParameterCount(StandIn):
    """`num_parameters`, which counts a quantized layer's weights, and not the bytes and scales that hold them."""

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model: Any = self._model()
        count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
        for layer in () if only_trainable else (quant_layers(model) | folded_layers(model)).values():
            count += layer.weight.numel() - sum(values.numel() for values in layer.fields.values())
        return count
