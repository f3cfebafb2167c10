"""What a pipeline takes and returns, and how its parts belong together. Only this knows modular ones from the rest."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dqc.errors import DqcError, suggest
from dqc.models.classes import find_class

# dqc sets these itself, so that both sides get the same and their outputs can be read.
RESERVED = ("prompt", "class_labels", "generator", "output_type", "return_dict")
MODULAR_OUTPUTS = ("images", "videos", "audio")


class Argument(NamedTuple):
    is_required: bool
    default: Any = None


@dataclass(frozen=True)
class PipelineInfo:
    """It is read from the class, so it needs no weights."""

    pipeline_class: Any
    arguments: Mapping[str, Argument]

    @classmethod
    def of(cls, pipe: Any) -> PipelineInfo:
        if _is_modular(type(pipe)):
            return cls(type(pipe), _inputs_of(pipe.blocks))
        return cls(type(pipe), _parameters_of(type(pipe)))

    @classmethod
    def of_index(cls, index: Mapping[str, Any]) -> PipelineInfo:
        """From the content of a folder's index."""
        pipeline_class = find_class("diffusers", index["_class_name"])
        if not _is_modular(pipeline_class):
            return cls(pipeline_class, _parameters_of(pipeline_class))
        blocks = find_class("diffusers", index.get("_blocks_class_name") or pipeline_class.default_blocks_name)
        return cls(pipeline_class, _inputs_of(blocks()))

    @property
    def name(self) -> str:
        return self.pipeline_class.__name__

    @property
    def condition(self) -> str | None:
        """The argument that says what to draw."""
        return next((name for name in ("prompt", "class_labels") if name in self.arguments), None)

    def build(
        self, index: dict[str, Any], folder: Path, parts: dict[str, Any], accessories: Mapping[str, tuple[Any, Path]]
    ) -> Any:
        """The pipeline in `folder`, around `parts`. `accessories`: the class and folder of those with no weights."""
        if _is_modular(self.pipeline_class):
            # `load_components` would only log a component's failure, and go on without it.
            loaded = {
                name: accessory_class.from_pretrained(home, local_files_only=True)
                for name, (accessory_class, home) in accessories.items()
                if name not in parts
            }
            pipe = self.pipeline_class(modular_config_dict=index)
            pipe.update_components(**loaded, **parts)
        else:
            absent = {name: None for name, entry in index.items() if entry == [None, None]}
            # Not DiffusionPipeline, which drops a passed model that is optional, as Wan's are, and loads the dense one.
            pipe = self.pipeline_class.from_pretrained(folder, local_files_only=True, **absent, **parts)
        for name, part in parts.items():
            if isinstance(part, nn.Module) and getattr(pipe, name, None) is not part:
                raise DqcError(f"{self.name} did not take its {name}. Load it yourself, and call dqc.quantize.")
        return pipe

    def step_count(self, given: Mapping[str, Any]) -> int | None:
        """Of a call with these arguments, if they or the pipeline say."""
        if listed := given.get("sigmas") or given.get("timesteps"):
            return len(listed)
        count = given.get("num_inference_steps", self.arguments.get("num_inference_steps", Argument(False)).default)
        return count if isinstance(count, int) else None

    def check(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name in RESERVED:
                raise DqcError(f"dqc sets the argument {name} itself. Use --prompt and --seeds instead.")
            if name not in self.arguments:
                raise DqcError(f"{self.name} takes no argument {name!r}.{suggest(name, self.arguments)}")
        for name, argument in self.arguments.items():
            if argument.is_required and name not in (*given, *RESERVED):
                raise DqcError(
                    f"{self.name} needs the argument {name}. Pass --arg {name}=..., or --image for a picture."
                )

    def outputs(self, result: Any) -> dict[str, Any]:
        """What a call made, by name, in the pipeline's own order. A modular one returns its whole state."""
        if _is_modular(self.pipeline_class):
            return {name: result.get(name) for name in MODULAR_OUTPUTS if result.get(name) is not None}
        return dict(result) if isinstance(result, Mapping) else {"images": result[0]}


def pipeline_bases() -> tuple[Any, ...]:
    from diffusers import DiffusionPipeline, ModularPipeline

    return DiffusionPipeline, ModularPipeline


def scheduler_of(pipe: Any, denoiser: nn.Module) -> Any:
    """One that is named after the denoiser, as `prior_scheduler` is after `prior`, or else the pipeline's, or None."""
    name = next((name for name, part in vars(pipe).items() if part is denoiser), "")
    return vars(pipe).get(f"{name.rpartition('_')[0] or name}_scheduler") or getattr(pipe, "scheduler", None)


def _is_modular(pipeline_class: Any) -> bool:
    return hasattr(pipeline_class, "default_blocks_name")


def _inputs_of(blocks: Any) -> dict[str, Argument]:
    return {entry.name: Argument(bool(entry.required), entry.default) for entry in blocks.inputs if entry.name}


def _parameters_of(pipeline_class: Any) -> dict[str, Argument]:
    _, *parameters = inspect.signature(pipeline_class.__call__).parameters.values()
    arguments = {
        parameter.name: Argument(True) if parameter.default is parameter.empty else Argument(False, parameter.default)
        for parameter in parameters
        if parameter.kind != parameter.VAR_KEYWORD
    }
    is_image_to_image = "image" in arguments and "strength" in arguments
    return arguments | {"image": Argument(True)} if is_image_to_image else arguments
