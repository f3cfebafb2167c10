"""dqc fit"""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from dqc.cli import options
from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import GATE_FAILED, session
from dqc.errors import DqcError
from dqc.io.sizes import format_bytes

if TYPE_CHECKING:
    from dqc.tools.fit.schema import Fit, Option

CHECKPOINT = "out/quantized"


def fit(
    model: options.Model,
    vram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 12GB. Default: the card's, or what is free here.")
    ] = None,
    card: Annotated[str | None, typer.Option(metavar="NAME", help="Such as rtx4090 or h100.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the recommended recipe here.")] = None,
    height: options.Side = None,
    width: options.Side = None,
    image: options.Pictures = None,
    arg: options.PipelineArgument = None,
    dtype: Annotated[str | None, typer.Option(help="Default: as stored, or bfloat16 for FP32 weights.")] = None,
    force: options.Force = False,
    revision: options.Revision = None,
    variant: options.Variant = None,
    subfolder: options.Subfolder = None,
    config: options.Config = None,
    components: options.Components = None,
    workflow: options.Workflow = None,
    offline: options.Offline = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List the recipes and the offloading that fit a card. It needs no GPU, and downloads no weights."""
    with session(as_json, debug) as current:
        from dqc.checkpoint.location import HubOptions
        from dqc.checkpoint.replacements import parse_replacements
        from dqc.io.publish import only_with_force, publish_files
        from dqc.planning.recipe import RECIPE_SUFFIXES, Recipe
        from dqc.tools.fit import run
        from dqc.tools.fit.cards import Card

        if out is not None and (out.suffix.lower() not in RECIPE_SUFFIXES or out.is_dir()):
            raise DqcError(f"{out} is no name for a recipe. Name a file that ends in .yaml or .json.")
        hub = HubOptions(revision, variant, subfolder, None, offline, None, config, workflow, components)
        arguments = options.pipeline_arguments(arg, height=height, width=width, image=image)
        result = run.fit(model, Card.of(vram, card), arguments, dtype, hub)
        best = result.options[0]
        written = out if best.fits else None
        if written is not None:
            file = written.expanduser()
            with publish_files(file, only_with_force(file, force)) as staging:
                Recipe.of(best.recipe).save(staging.folder / file.name)

        source = {"revision": revision, "variant": variant, "subfolder": subfolder, "config": config}
        source["workflow"] = workflow
        given: dict[str, Any] = {name: value for name, value in source.items() if value} | {"dtype": result.dtype}
        given |= {"components": parse_replacements(components)} if components else {}
        usages = [_usage(model, given, option, written if option is best else None) for option in result.options]
        document: dict[str, Any] = result.model_dump(mode="json") | {"out": written and str(written)}
        document["options"] = [option | usage for option, usage in zip(document["options"], usages, strict=True)]
        current.show(document, lambda console: _print(console, result, usages[0], written))
        if not best.fits:
            raise typer.Exit(GATE_FAILED)


def _usage(model: str, given: dict[str, Any], option: Option, file: Path | None) -> dict[str, str | None]:
    """The command that makes the checkpoint, if one is needed, and the call that serves it."""
    recipe, command = option.recipe, None
    if recipe != {"method": "none"}:
        start, flags = "", ["--recipe", str(file or "recipe.json")]
        if "components" not in recipe and file is None:
            flags = ["-m", recipe["method"], *(["--weight-only"] if "activations" in recipe else [])]
        elif file is None:
            start = f"echo {shlex.quote(json.dumps(recipe))} > recipe.json && "
        flags += [word for name, value in given.items() if name != "components" for word in (f"--{name}", value)]
        flags += [word for pair in given.get("components", {}).items() for word in ("--with", "=".join(pair))]
        command = start + shlex.join(["dqc", "quantize", model, *flags, "-o", CHECKPOINT])
        model, given = CHECKPOINT, {}
    keywords = given | {"device": "cuda"} | ({} if option.offload == "none" else {"offload": option.offload})
    listed = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in keywords.items())
    return {"command": command, "load": f"dqc.load({', '.join([json.dumps(model, ensure_ascii=False), *listed])})"}


def _print(console: Console, result: Fit, usage: dict[str, str | None], written: Path | None) -> None:
    best, card = result.options[0], result.card
    has_decoder = any(_component_setting(option, is_autoencoder=True) for option in result.options)
    columns = {"Text encoder": False} | ({"VAE": True} if has_decoder else {})
    print_table(
        console,
        ["Denoiser", *columns, "Offload", *best.components, "Peak VRAM", "Fits", "Native"],
        (
            [
                _label(option.recipe),
                *(_label(_component_setting(option, is_autoencoder)) for is_autoencoder in columns.values()),
                option.offload,
                *map(format_bytes, [*option.components.values(), option.peak_bytes]),
                "yes" if option.fits else "no",
                {True: "yes", False: "emulated", None: "?"}[option.native],
            ]
            for option in result.options
        ),
    )
    size = ", ".join(f"{name}={value}" for name, value in result.arguments.items()) or "the pipeline's default size"
    print_notes(console, [f"The peaks are estimates, in {result.dtype} at {size}.", *result.notes])
    room = format_bytes(card.vram_bytes) + (f" ({card.name})" if card.name else "")
    if not best.fits:
        lines = [f"Nothing fits in {room}: the least is {format_bytes(best.peak_bytes)}. Lower --height and --width."]
    else:
        lines = [f"Recommended for {room}: the first row." + (f" Wrote its recipe to {written}." if written else "")]
        lines += [f"  {line}" for line in usage.values() if line]
    console.print("\n".join(lines), soft_wrap=True)


def _component_setting(option: Option, is_autoencoder: bool) -> dict[str, Any] | None:
    """All the text encoders share one, and so do all the autoencoders."""
    settings = option.recipe.get("components", {}).items()
    return next((setting for name, setting in settings if (name in option.autoencoders) == is_autoencoder), None)


def _label(setting: dict[str, Any] | None) -> str:
    if setting is None or setting["method"] == "none":
        return "as it is"
    return setting["method"] + (" weight-only" if "activations" in setting else "")
