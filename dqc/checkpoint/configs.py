"""A live model as its own library saves and loads it: its config, and its tensors' names."""

from __future__ import annotations

import copy
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, QuantizationConfig
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError, first_line
from dqc.io.public import public_config
from dqc.io.text import read_json_object
from dqc.layers.state import answer_for_weights
from dqc.layers.step_policy import follow_steps
from dqc.models.classes import CONFIG_KEY, library_of
from dqc.models.pipeline_hooks import watch_pipelines


def with_current_names(model: Any, tensors: dict[str, ReadableTensor]) -> dict[str, ReadableTensor]:
    """The tensors of files as the library of `model`, which is unquantized, would rename and convert them."""
    if library_of(type(model)) == "diffusers":
        return model._fix_state_dict_keys_on_load(dict(tensors))
    return _as_transformers_holds(model, tensors)


def load_generation_config(model: Any, stored: StoredModel) -> None:
    """As `from_pretrained` does for a model that writes text. Older ones keep these settings in config.json."""
    if (default := getattr(model, "generation_config", None)) is None:
        return
    if (path := stored.generation_config_path).is_file():
        model.generation_config = default.from_dict(read_json_object(path))
    else:
        model.generation_config = default.from_model_config(copy.deepcopy(stored.config))


def config_of(model: Any) -> dict[str, Any]:
    """What the model's config.json should hold."""
    if hasattr(model, "to_json_string"):
        config = json.loads(model.to_json_string())
    elif library_of(type(model)) == "transformers":
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    else:
        raise DqcError(
            f"{type(model).__name__} is not a diffusers or transformers model, so nothing could rebuild it from a "
            "checkpoint. Save its state_dict() instead."
        )
    config = public_config(config)
    if is_quantized_by_dqc(config):
        del config[CONFIG_KEY]  # A model that was built from a checkpoint's config has it too.
    quantization = QuantizationConfig.of(model)
    return config | {CONFIG_KEY: quantization.to_dict()} if quantization else config


def mark_quantized(model: Any) -> None:
    """Fit a quantized model to its library, so that a plain `from_pretrained` refuses what it saves.

    The config's entry is made from the layers at each save. Models that are built from the config would inherit it.
    """
    if (quantization := QuantizationConfig.of(model)) and quantization.changes_weights:
        answer_for_weights(model)
        watch_pipelines()  # So that `update_weights` can wait for their requests.
        if wide_steps := next((spec.wide_steps for spec in quantization.layers.values() if spec.wide_steps), None):
            follow_steps(model, wide_steps)
        if hasattr(model, "to_json_string"):
            model.to_json_string = ConfigWithEntry(model)
        elif library_of(type(model)) == "transformers":
            model.save_pretrained = SaveAsVariant(model)


class StandIn:
    """Takes the place of a method of one model."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's memory until the next collection.

    def __reduce__(self) -> Any:
        return type(self), (self._model(),)


class ConfigWithEntry(StandIn):
    """diffusers' `to_json_string`, from which it writes config.json."""

    def __call__(self) -> str:
        model: Any = self._model()
        config = json.loads(type(model).to_json_string(model))
        if quantization := QuantizationConfig.of(model):
            config[CONFIG_KEY] = quantization.to_dict()
        return json.dumps(config, indent=2, sort_keys=True) + "\n"


class SaveAsVariant(StandIn):
    """transformers' `save_pretrained`, with the file names that only dqc looks for.

    transformers skips a quantization method that it does not know, and gives those layers random weights.
    """

    def __call__(
        self, save_directory: Any, *, variant: str | None = None, max_shard_size: int | str = "5GB", **options: Any
    ) -> Any:
        if variant:
            raise DqcError(f"A model that dqc quantized cannot be saved as the variant {variant}. Leave that out.")
        model: Any = self._model()
        options |= {"variant": TRANSFORMERS_VARIANT, "max_shard_size": max_shard_size, "save_original_format": False}
        config, model.config = model.config, copy.copy(model.config)
        try:
            if quantization := QuantizationConfig.of(model):
                setattr(model.config, CONFIG_KEY, quantization.to_dict())
            return type(model).save_pretrained(model, save_directory, **options)
        finally:
            model.config = config


@dataclass(frozen=True, eq=False)
class _ConvertedTensor(ReadableTensor):
    name: str
    convert: Callable[[], dict[str, Tensor]]

    def read(self, start: int, stop: int) -> Tensor:
        return self.convert()[self.name].view(-1)[start:stop]


def _as_transformers_holds(model: Any, tensors: Mapping[str, ReadableTensor]) -> dict[str, ReadableTensor]:
    """Rename and convert as transformers' loader would, but only as each tensor is read. `model` may be on `meta`.

    Files hold a matrix for each expert of a mixture, for example, and the model holds them stacked.
    """
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError as error:
        raise DqcError(f"This transformers loads weights in a way that dqc does not know ({error}).") from error

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, ReadableTensor] = {}
    # The tensor that a conversion makes first -> (pattern, name) for each tensor that goes into it.
    inputs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if pattern and target in state:
            inputs[target].append((pattern, name))
        else:
            found[name if name in state else target] = tensors[name]

    @lru_cache(maxsize=1)  # A tensor is read in pieces, and one after another.
    def convert(target: str, read: Callable[[ReadableTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[inputs[target][0][0]])
        for pattern, name in inputs[target]:
            converter.add_tensor(target, name, pattern, read(tensors[name]))
        try:
            made = converter.convert(target, model=model, config=model.config)
        except Exception as error:  # Each conversion raises what it likes at a missing or misshapen part.
            path = tensors[inputs[target][0][1]].path
            raise DqcError(f"{path} cannot give {target} ({first_line(error)}). Download the model again.") from error
        return {name: (one[0] if isinstance(one, list) else one).contiguous() for name, one in made.items()}

    for target, parts in inputs.items():
        path, values = tensors[parts[0][1]].path, partial(convert, target, ReadableTensor.whole)
        for name, blank in convert(target, _blank).items():
            found[name] = _ConvertedTensor(path, blank.dtype, tuple(blank.shape), name, values)
    return found


def _blank(stored: ReadableTensor) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")
