"""What a pipeline takes and returns, and how its parts belong together. Only this knows modular ones from the rest."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dqc.errors import DqcError, first_line, suggest
from dqc.models.classes import find_class
from dqc.models.components import denoisers_of

# dqc sets these itself, so that both sides get the same and their outputs can be read.
RESERVED = ("prompt", "class_labels", "generator", "output_type", "return_dict")
# In the index of a pipeline that has been cut down to one workflow.
WORKFLOW_KEY = "_workflow"
BLOCKS_KEY = "_blocks_class_name"
# dqc's name for an output -> the pipelines' names for it.
OUTPUTS = {
    "images": ("images", "image", "rgb", "prediction"),
    "videos": ("videos", "frames", "video"),
    "audio": ("audio", "audios", "sound"),
}
# In a modular pipeline's state, the other names hold inputs, or what was made of them on the way.
MODULAR_OUTPUTS = ("images", "videos", "audio", "audios", "sound")
FRAME_RATES = ("frame_rate", "fps", "target_fps")
# The last to touch the sound comes first: a vocoder's rate may be above its VAE's.
SOUND_MAKERS = ("vocoder", "audio_vae", "sound_tokenizer", "mel", "vae", "unet")
SOUND_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")
# These need their `image`, or what is made of it, although most give it a default of None. JoyImage's editor does not.
NEEDS_A_PICTURE = re.compile(r"(?<!Joy)ImageEdit|ChronoEdit|Im(g|age)(2|To)(Img|Video)|Inpaint|Fill|Layered|Pix2Pix")
IN_PLACE_OF_A_PICTURE = {"image_embeds", "latents"}


class Argument(NamedTuple):
    # In every call. What a modular pipeline needs depends on what else it is given, so ask `missing`.
    is_required: bool
    default: Any = None


@dataclass(frozen=True)
class PipelineInfo:
    """It is read from the class, so it needs no weights."""

    pipeline_class: Any
    arguments: Mapping[str, Argument]
    # Of a modular pipeline.
    blocks: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, pipe: Any) -> PipelineInfo:
        if _is_modular(type(pipe)):
            return cls._of_blocks(type(pipe), pipe.blocks)
        return cls(type(pipe), _parameters_of(type(pipe)))

    @classmethod
    def of_index(cls, index: Mapping[str, Any]) -> PipelineInfo:
        """From the content of a folder's index."""
        pipeline_class = find_class("diffusers", index.get("_class_name"))
        if not _is_modular(pipeline_class):
            return cls(pipeline_class, _parameters_of(pipeline_class))
        blocks = _all_blocks(pipeline_class, index)
        if workflow := workflow_of(index):
            blocks = _workflow_blocks(pipeline_class, blocks, workflow)
        return cls._of_blocks(pipeline_class, blocks)

    @classmethod
    def _of_blocks(cls, pipeline_class: Any, blocks: Any) -> PipelineInfo:
        arguments = {entry.name: Argument(False, entry.default) for entry in blocks.inputs if entry.name}
        return cls(pipeline_class, arguments, blocks)

    @property
    def name(self) -> str:
        return self.pipeline_class.__name__

    @property
    def condition(self) -> str | None:
        """The argument that says what to draw."""
        return next((name for name in ("prompt", "class_labels") if name in self.arguments), None)

    @property
    def workflows(self) -> list[str]:
        """Those that are left to choose from."""
        return list(_triggers(self.blocks))

    def build(
        self, index: dict[str, Any], folder: Path, parts: dict[str, Any], accessories: Mapping[str, tuple[Any, Path]]
    ) -> Any:
        """The pipeline in `folder`, around `parts`. `accessories`: the class and folder of those with no weights."""
        if self.blocks is not None:
            # `load_components` would only log a component's failure, and go on without it.
            loaded = {
                name: accessory_class.from_pretrained(home, local_files_only=True)
                for name, (accessory_class, home) in accessories.items()
                if name not in parts
            }
            pipe = self.pipeline_class(blocks=self.blocks, modular_config_dict=index)
            pipe.update_components(**loaded, **parts)
            # So that it is saved as it was loaded.
            pipe.register_to_config(**{key: index[key] for key in (BLOCKS_KEY, WORKFLOW_KEY) if key in index})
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
        count = self._with_defaults(given).get("num_inference_steps")
        return count if isinstance(count, int) else None

    def check(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name in RESERVED:
                raise DqcError(f"dqc sets the argument {name} itself. Use --prompt and --seeds instead.")
            if name not in self.arguments:
                raise DqcError(f"{self.name} takes no argument {name!r}.{suggest(name, self.arguments)}")
        if missing := self.missing(given):
            flag = "--image FILE, or give each prompt one" if missing[0] == "image" else f"--arg {missing[0]}=..."
            raise DqcError(f"{self.name} needs the argument {missing[0]}. Pass {flag}.")

    def missing(self, given: Mapping[str, Any]) -> list[str]:
        """The arguments that a call lacks, other than those that dqc sets."""
        known = {*given, *RESERVED}
        if self.blocks is None:
            known |= {"image"} if known & IN_PLACE_OF_A_PICTURE else set()
            return [name for name, argument in self.arguments.items() if argument.is_required and name not in known]
        lacking = [name for name in self._unfilled_inputs(given) if name not in known]
        # Without its picture, a pipeline skips the encoder and asks for embeddings. Its workflows name the real need.
        needs = ([name for name in triggers if name not in known] for triggers in _triggers(self.blocks).values())
        return lacking and (min(needs, key=len, default=[]) or lacking)

    def outputs(self, result: Any) -> dict[str, Any]:
        """What a call made: its "images" or "videos" first, and then its "audio"."""
        if self.blocks is not None:  # It returns its whole state.
            declared = (entry.name for entry in self.blocks.outputs)
            result = {name: result.get(name) for name in declared if name in MODULAR_OUTPUTS}
        elif not isinstance(result, Mapping):
            return {"images": result[0]}
        found = {kind: result[name] for kind in OUTPUTS for name in OUTPUTS[kind] if result.get(name) is not None}
        if not found and result:  # A pipeline of the user's own may call its pictures anything.
            return {"images": next(iter(result.values()))}
        if not found:
            raise DqcError(f"{self.name} made no pictures, video or sound. Name a pipeline that decodes its result.")
        if getattr(found.get("videos"), "ndim", None) == 4:  # Cosmos 3 leaves the batch out.
            found["videos"] = found["videos"][None]
        return found

    def rates(self, pipe: Any, arguments: Mapping[str, Any]) -> tuple[float | None, int | None]:
        """The frames a second and the samples a second of a call with these arguments, where the pipeline says."""
        values = self._with_defaults(arguments)
        frame_rates = *map(values.get, FRAME_RATES), getattr(pipe, "fps", None)
        configs = (getattr(getattr(pipe, name, None), "config", None) for name in SOUND_MAKERS)
        sound_rates = (getattr(config, key, None) for config in configs for key in SOUND_RATES)
        return next(filter(None, frame_rates), None), next(filter(None, sound_rates), None)

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: argument.default for name, argument in self.arguments.items()} | dict(given)

    def _unfilled_inputs(self, given: Mapping[str, Any]) -> list[str]:
        """Of the blocks that would run. The others ask for what these make, such as latents."""
        from diffusers.modular_pipelines import SequentialPipelineBlocks

        values = self._with_defaults({**given, "prompt": "a prompt"})
        try:
            chosen = SequentialPipelineBlocks.from_blocks_dict({"all": self.blocks}).get_execution_blocks(**values)
        except ValueError as error:
            raise DqcError(f"{self.name} refused its arguments: {first_line(error)}") from error
        required = (entry.name for entry in chosen.inputs if entry.name and entry.required and entry.default is None)
        return [name for name in required if values.get(name) is None]


def rehearsal_steps(pipe: Any) -> int:
    """The fewest steps that meet every shape."""
    # Video and sound share their first timestep, so only the second step has two. MiniMax-H3 runs one fewer than asked.
    has_two_clocks = any(len(schedulers_of(pipe, model)) > 1 for model in denoisers_of(pipe).values())
    return 3 if has_two_clocks else 2


def workflow_of(index: Mapping[str, Any] | None) -> str | None:
    """`index` may also be a live pipeline's config."""
    return (index or {}).get(WORKFLOW_KEY)


def with_workflow(index: dict[str, Any], workflow: str | None) -> dict[str, Any]:
    """The index of that workflow alone, without the components that only others need."""
    if workflow is None:
        return index
    pipeline_class = find_class("diffusers", index.get("_class_name"))
    blocks = _all_blocks(pipeline_class, index) if _is_modular(pipeline_class) else None
    chosen = _workflow_blocks(pipeline_class, blocks, workflow)
    if stored := workflow_of(index):
        held = _component_names(_workflow_blocks(pipeline_class, blocks, stored))
        from_files = (spec.name for spec in chosen.expected_components if spec.default_creation_method != "from_config")
        if absent := [name for name in from_files if name not in held]:
            raise DqcError(
                f"This checkpoint was made for the workflow {stored}, and lacks the {absent[0]} that {workflow} needs. "
                f"Quantize the original with --workflow {workflow}."
            )
    unused = _component_names(blocks) - _component_names(chosen)
    return {key: value for key, value in index.items() if key not in unused} | {WORKFLOW_KEY: workflow}


def pipeline_bases() -> tuple[Any, ...]:
    from diffusers import DiffusionPipeline, ModularPipeline

    return DiffusionPipeline, ModularPipeline


def schedulers_of(pipe: Any, denoiser: nn.Module) -> list[Any]:
    """One for each of the denoiser's outputs, of which the last serves all that follow it.

    The first is named after the denoiser, as `prior_scheduler` is after `prior`, or else is the pipeline's.
    Sound comes second. Where the pipeline has no scheduler for it, a copy of the first steps it.
    """
    name = next((name for name, part in vars(pipe).items() if part is denoiser), "")
    first = vars(pipe).get(f"{name.rpartition('_')[0] or name}_scheduler") or getattr(pipe, "scheduler", None)
    return [scheduler for scheduler in (first, vars(pipe).get("audio_scheduler")) if scheduler is not None]


def hide_progress_bars(pipe: Any) -> None:
    if not _is_modular(type(pipe)):
        pipe.set_progress_bar_config(disable=True)
        return
    # diffusers reaches only the outermost blocks. These are copies, since a copied pipeline shares the user's.
    pipe._blocks = pipe.blocks
    pending = [pipe._blocks]
    while pending:
        block = pending.pop()
        pending += block.sub_blocks.values() if block.sub_blocks else ()
        if hasattr(block, "set_progress_bar_config"):
            block.set_progress_bar_config(disable=True)


def _is_modular(pipeline_class: Any) -> bool:
    return hasattr(pipeline_class, "default_blocks_name")


def _all_blocks(pipeline_class: Any, index: Mapping[str, Any]) -> Any:
    """diffusers saves blocks that were put together by hand under their empty base class, and opens the usual ones."""
    name = index.get(BLOCKS_KEY)
    if name is None or not find_class("diffusers", name).block_classes:
        name = pipeline_class.default_blocks_name
    return find_class("diffusers", name)()


def _triggers(blocks: Any) -> dict[str, Mapping[str, Any]]:
    """Workflow -> the arguments that start it. Where there are several ways, the first."""
    workflows = getattr(blocks, "_workflow_map", None) or {}
    return {name: ways[0] if isinstance(ways, tuple) else ways for name, ways in workflows.items()}


def _workflow_blocks(pipeline_class: Any, blocks: Any, workflow: str) -> Any:
    name, known = pipeline_class.__name__, list(_triggers(blocks))
    if not known:
        raise DqcError(f"{name} has no workflows to choose from. Leave --workflow (workflow=) out.")
    if workflow not in known:
        raise DqcError(f"{name} has no workflow {workflow!r}. Choose from: {', '.join(known)}.")
    return blocks.get_workflow(workflow)


def _component_names(blocks: Any) -> set[str]:
    return {spec.name for spec in blocks.expected_components}


def _parameters_of(pipeline_class: Any) -> dict[str, Argument]:
    _, *parameters = inspect.signature(pipeline_class.__call__).parameters.values()
    arguments = {
        parameter.name: Argument(True) if parameter.default is parameter.empty else Argument(False, parameter.default)
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    needs_picture = "strength" in arguments or NEEDS_A_PICTURE.search(pipeline_class.__name__)
    return arguments | {"image": Argument(True)} if "image" in arguments and needs_picture else arguments
