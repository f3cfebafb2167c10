"""A live model as its own library saves and loads it: its config, and its tensors' names."""

from __future__ import annotations

import copy
import json
import weakref
from typing import Any

from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, QuantizationConfig
from dqc.checkpoint.location import GENERATION_CONFIG
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.checkpoint.transformers_conversion import as_the_model_holds
from dqc.errors import DqcError
from dqc.io.text import read_json_object
from dqc.layers.state import answer_for_weights
from dqc.layers.step_policy import follow_steps
from dqc.models.classes import CONFIG_KEY, library_of
from dqc.models.pipeline_hooks import watch_pipelines


def with_current_names(model: Any, tensors: dict[str, ReadableTensor]) -> dict[str, ReadableTensor]:
    """The tensors of files as the library of `model`, which is unquantized, would rename and convert them."""
    if library_of(type(model)) == "diffusers":
        return model._fix_state_dict_keys_on_load(dict(tensors))
    return as_the_model_holds(model, tensors)


def load_generation_config(model: Any, stored: StoredModel) -> None:
    """As `from_pretrained` does for a model that writes text. Older ones keep these settings in config.json."""
    if (default := getattr(model, "generation_config", None)) is None:
        return
    if (path := stored.origin / GENERATION_CONFIG).is_file():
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
    config = without_origin(config)
    if is_quantized_by_dqc(config):
        del config[CONFIG_KEY]  # An unquantized ControlNet copies it from the model that it is built from.
    quantization = QuantizationConfig.of(model)
    return config | {CONFIG_KEY: quantization.to_dict()} if quantization else config


def without_origin(config: Any) -> Any:
    """diffusers and transformers note where they loaded a model from, also in the configs of its parts."""
    if not isinstance(config, dict):
        return config
    return {key: without_origin(value) for key, value in config.items() if not key.endswith("name_or_path")}


def mark_quantized(model: Any) -> None:
    """Fit a quantized model to its library. The config entry makes a plain `from_pretrained` refuse what it saves."""
    if (quantization := QuantizationConfig.of(model)) and quantization.layers:
        answer_for_weights(model)
        watch_pipelines()  # So that `update_weights` can wait for their requests.
        if wide_steps := next((spec.wide_steps for spec in quantization.layers.values() if spec.wide_steps), None):
            follow_steps(model, wide_steps)
        if hasattr(model, "register_to_config"):
            model.register_to_config(**{CONFIG_KEY: quantization.to_dict()})
        elif library_of(type(model)) == "transformers":
            setattr(model.config, CONFIG_KEY, quantization.to_dict())
            model.save_pretrained = SaveAsVariant(model)


class SaveAsVariant:
    """Stands in for one model's `save_pretrained`, and gives its files the names that only dqc looks for.

    transformers skips a quantization method that it does not know, and gives those layers random weights.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's memory until the next collection.

    def __call__(
        self, save_directory: Any, *, variant: str | None = None, max_shard_size: int | str = "5GB", **options: Any
    ) -> Any:
        if variant:
            raise DqcError(f"A model that dqc quantized cannot be saved as the variant {variant}. Leave that out.")
        model: Any = self._model()
        options |= {"variant": TRANSFORMERS_VARIANT, "max_shard_size": max_shard_size, "save_original_format": False}
        return type(model).save_pretrained(model, save_directory, **options)

    def __reduce__(self) -> Any:
        return type(self), (self._model(),)
