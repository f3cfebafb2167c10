"""Flags that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dqc.errors import DqcError

if TYPE_CHECKING:
    from dqc.planning.recipe import Recipe

SAMPLING, GATES, LOADING = "Sampling", "Scores and gates", "Loading"

Model = Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.", show_default=False)]
Method = Annotated[str | None, Option("--method", "-m", help="fp8, int8, mxfp8, mxfp4, nvfp4 or none.")]
WeightOnly = Annotated[bool, Option("--weight-only", help="Leave activations as they are.")]
Attention = Annotated[str | None, Option(metavar="MODE", help="Quantize attention: int8, fp8 or none.")]
StepCache = Annotated[
    str | None, Option(metavar="SHARE", help="The share of the steps to compute, such as 0.5, or a list: 0,1,3,-1.")
]
Json = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks, and other libraries' warnings.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output of dqc.")]

Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... Default: the best one here.", rich_help_panel=LOADING)]
Offload = Annotated[
    str, Option(help="For a small GPU: none, model, block, or auto by free VRAM.", rich_help_panel=LOADING)
]
Backend = Annotated[str | None, Option(help="Pin the kernels: names, with commas.", rich_help_panel=LOADING)]
Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.", rich_help_panel=LOADING)]
Variant = Annotated[str | None, Option(help="The weight files' variant, such as fp16.", rich_help_panel=LOADING)]
Subfolder = Annotated[str | None, Option(help="One model inside MODEL.", rich_help_panel=LOADING)]
Config = Annotated[str | None, Option(help="For a single file: its diffusers model.", rich_help_panel=LOADING)]
Offline = Annotated[bool, Option("--offline", help="Use only files that are here.", rich_help_panel=LOADING)]

PromptFile = Annotated[
    Path | None,
    Option("--prompts", metavar="FILE", help=".txt, .csv, .tsv, .json or .jsonl.", rich_help_panel=SAMPLING),
]
Prompt = Annotated[list[str] | None, Option(metavar="TEXT", help="A prompt; repeatable.", rich_help_panel=SAMPLING)]
Seeds = Annotated[int | None, Option(metavar="N", help="How many seeds for each prompt.", rich_help_panel=SAMPLING)]
Steps = Annotated[int | None, Option(metavar="N", help="Denoising steps.", rich_help_panel=SAMPLING)]
Scheduler = Annotated[str | None, Option(metavar="NAME", help="A diffusers class name.", rich_help_panel=SAMPLING)]
Side = Annotated[int | None, Option(metavar="PX", help="Of the pictures.", rich_help_panel=SAMPLING)]
Picture = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="The input of image-to-image or editing; repeatable.", rich_help_panel=SAMPLING),
]
PipelineArgument = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="Any pipeline argument; repeatable.", rich_help_panel=SAMPLING),
]
Dtype = Annotated[
    str, Option(help="What both sides compute in. By component: bf16,vae=fp32.", rich_help_panel=SAMPLING)
]
Lora = Annotated[
    list[str] | None,
    Option(metavar="FILE[:SCALE][@COMPONENT]", help="Merge it first; repeatable.", rich_help_panel=LOADING),
]

Gate = Annotated[float | None, Option(metavar="X", help="A limit on the mean.", rich_help_panel=GATES)]
LpipsWeights = Annotated[
    Path | None,
    Option(metavar="PATH", help="torchvision's AlexNet or VGG-16: a file or a folder.", rich_help_panel=GATES),
]
LpipsNetwork = Annotated[
    str | None, Option(metavar="NAME", help="alex or vgg. Default: alex, if it can be had.", rich_help_panel=GATES)
]
LpipsSize = Annotated[
    int | None, Option(metavar="PX", help="Resize first; others publish at 256.", rich_help_panel=GATES)
]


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
        try:
            is_text = name.endswith(("prompt", "prompt_2", "prompt_3"))
            keyword = text.lower().replace("none", "null") if text.lower() in ("true", "false", "none") else text
            arguments[name] = text if is_text else json.loads(keyword)
        except ValueError:
            arguments[name] = text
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
