"""Flags that several commands share."""
# ruff: noqa: RUF009

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dqc.cli.session import command_line
from dqc.errors import DqcError
from dqc.io.documents import typed_value
from dqc.tools.keywords import Keyword, Options, option, parameter_of
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates
from dqc.tools.runs.options import LoadingOptions, SamplingOptions

if TYPE_CHECKING:
    from dqc.planning.recipe import Recipe


@dataclass(frozen=True)
class Inputs(Options):
    """The flags that Python takes as `prompts` and `arguments`."""

    heading = SamplingOptions.heading

    prompts: Path | None = option(None, Path, ".txt, .csv, .tsv, .json or .jsonl.", "FILE")
    prompt: list[str] | None = option(None, list[str], "A prompt; repeatable.", "TEXT")
    height: int | None = option(None, int, "Of the pictures.", "PX")
    width: int | None = option(None, int, "Of the pictures.", "PX")
    image: list[Path] | None = option(None, list[Path], "The input of image-to-image or editing; repeatable.", "FILE")
    arg: list[str] | None = option(None, list[str], "Any pipeline argument; repeatable.", "NAME=VALUE")


@dataclass(frozen=True)
class Speedups(Options):
    """The flags that set a recipe's keys of the same names."""

    heading = "Speed-ups"

    attention: str | None = option(None, str, "Quantize attention: int8, fp8 or none.", "MODE")
    sparse_attention: str | None = option(None, str, "The share of long self-attention to do, such as 0.25.", "SHARE")
    step_cache: str | None = option(
        None, str, "The share of the steps to compute, such as 0.5, or a list: 0,1,3,-1.", "SHARE"
    )


SCORED_RUN = Inputs, SamplingOptions, Gates, MetricOptions, LoadingOptions
Command = Callable[..., None]


def _flags(group: type[Options]) -> dict[str, inspect.Parameter]:
    parameters = {}
    for name, _, default, flag in group.keywords():
        if flag:
            names = [flag.name] if flag.name else []
            shown = Option(*names, help=flag.help, metavar=flag.metavar, rich_help_panel=group.heading)
            parameters[name] = parameter_of(Keyword(name, Annotated[flag.type, shown], default, flag))
    return parameters


def _flag(group: type[Options], name: str) -> Any:
    """For a command that takes only some of a group."""
    return _flags(group)[name].annotation.__metadata__[0]


Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a file.", show_default=False)]
Method = Annotated[
    str | None, Option("--method", "-m", help="fp8, int8, mxfp8, mxfp4, nvfp4, w3a8, w4a8, w5a8, w6a8 or none.")
]
WeightOnly = Annotated[bool, Option("--weight-only", help="Leave activations as they are.")]
Json = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks, and other libraries' warnings.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output of dqc.")]
Subfolder = Annotated[str | None, Option(help="One model inside MODEL.", rich_help_panel=LoadingOptions.heading)]
Config = Annotated[str | None, _flag(LoadingOptions, "config")]
Components = Annotated[list[str] | None, _flag(LoadingOptions, "components")]
Device = Annotated[str | None, _flag(LoadingOptions, "device")]
Offload = Annotated[str, _flag(LoadingOptions, "offload")]
Backend = Annotated[str | None, _flag(LoadingOptions, "backend")]
Revision = Annotated[str | None, _flag(LoadingOptions, "revision")]
Variant = Annotated[str | None, _flag(LoadingOptions, "variant")]
Workflow = Annotated[str | None, _flag(LoadingOptions, "workflow")]
Offline = Annotated[bool, _flag(LoadingOptions, "local_files_only")]
Lora = Annotated[list[str] | None, _flag(LoadingOptions, "lora")]
Side = Annotated[int | None, _flag(Inputs, "height")]
Pictures = Annotated[list[Path] | None, _flag(Inputs, "image")]
PipelineArgument = Annotated[list[str] | None, _flag(Inputs, "arg")]


def with_flags(*groups: type[Options]) -> Callable[[Command], Command]:
    """The command's `**flags` are those of the groups."""

    def declare(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        *parameters, _ = signature.parameters.values()
        parameters += [parameter for group in groups for parameter in _flags(group).values()]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return declare


def take(group: type[Options], flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the group's from `flags`, and return them."""
    return {keyword.name: flags.pop(keyword.name) for keyword in group.keywords()}


def python_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """What `dqc.compare` and `dqc.tune` take for the flags of `SCORED_RUN`."""
    return input_keywords(flags) | {"distributed": True, "command": command_line()}


def input_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, with those of `Inputs` as `prompts` and `arguments`."""
    keywords = dict(flags)
    inputs = Inputs(**take(Inputs, keywords))
    return keywords | {
        "prompts": all_prompts(inputs.prompts, inputs.prompt),
        "arguments": pipeline_arguments(inputs.arg, height=inputs.height, width=inputs.width, image=inputs.image),
    }


def pipeline_arguments(pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Values are read as JSON where they are JSON, and as text otherwise. A prompt is always text."""
    arguments = {name: value for name, value in flags.items() if value is not None}
    if isinstance(pictures := arguments.get("image"), list) and len(pictures) == 1:
        arguments["image"] = pictures[0]
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise DqcError(f"--arg {pair} has no value. Write it as NAME=VALUE, such as guidance_scale=3.5.")
        if name in arguments:
            raise DqcError(f"The pipeline argument {name} is given twice. Keep one.")
        is_text = name.endswith(("prompt", "prompt_2", "prompt_3"))
        if not is_text and re.fullmatch(r"\s*-?\d+,\d+\s*", text):
            raise DqcError(f"--arg {pair} could be a number or a list. Write {text.replace(',', '.')} or [{text}].")
        arguments[name] = text if is_text else typed_value(text)
    return arguments


def all_prompts(file: Path | None, texts: list[str] | None) -> list[Any] | None:
    from dqc.generation.prompts import READERS, read_prompt_rows

    for text in texts or ():
        if text.lower().endswith(tuple(READERS)) and len(text.split()) == 1:
            raise DqcError(f"--prompt takes the prompt's own text. To read the file {text}, pass --prompts.")
    return [*(prompt.as_row() for prompt in (read_prompt_rows(file) if file else ())), *(texts or ())] or None


def recipe_from_flags(method: str | None, file: Path | None, ignore: list[str] | None, **flags: Any) -> Recipe:
    """Flags replace the file's values, except --ignore, which adds to them."""
    from dqc.planning.recipe import Recipe

    if (method is None) == (file is None):
        raise DqcError("Pass either -m METHOD or --recipe FILE.")
    fields: dict[str, Any] = Recipe.of(file).model_dump(exclude_unset=True) if file else {"method": method}
    fields |= {name: value for name, value in flags.items() if value not in (None, [])}
    return Recipe.of(fields | {"ignore": [*fields.get("ignore", ()), *(ignore or ())]})
