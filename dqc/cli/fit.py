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
    card: Annotated[str | None, typer.Option(metavar="NAME", help="Such as h100 or 4070-laptop.")] = None,
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Host memory. Default: what is free here, if the card is here.")
    ] = None,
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
        result = run.fit(model, Card.of(vram, card, ram), arguments, dtype, hub)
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
        is_lone = list(best.components) == ["model"]
        sampling = None if is_lone else _flags({"height": height, "width": width, "image": image, "arg": arg})
        usages = [
            _usage(model, given, sampling, option, written if option is best else None) for option in result.options
        ]
        document: dict[str, Any] = result.model_dump(mode="json") | {"out": written and str(written)}
        document["options"] = [option | usage for option, usage in zip(document["options"], usages, strict=True)]
        current.show(document, lambda console: _print(console, result, usages[0], written))
        if not best.fits:
            raise typer.Exit(GATE_FAILED)


def _usage(
    model: str, given: dict[str, Any], sampling: list[str] | None, option: Option, file: Path | None
) -> dict[str, str | None]:
    """The command that makes the checkpoint, if one is needed, and the call and the command that run it.

    `sampling` holds the flags that the peak is for, and is None for a lone model.
    """
    recipe, command = option.recipe, None
    if recipe != {"method": "none"}:
        start, flags = "", ["--recipe", str(file or "recipe.json")]
        if "components" not in recipe and file is None:
            flags = ["-m", recipe["method"], *(["--weight-only"] if "activations" in recipe else [])]
        elif file is None:
            start = f"echo {shlex.quote(json.dumps(recipe))} > recipe.json && "
        flags += _flags(given)
        command = start + shlex.join(["dqc", "quantize", model, *flags, "-o", CHECKPOINT])
        model, given = CHECKPOINT, {}
    keywords = given | {"device": "cuda"} | ({} if option.offload == "none" else {"offload": option.offload})
    listed = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in keywords.items())
    load = f"dqc.load({', '.join([json.dumps(model, ensure_ascii=False), *listed])})"
    flags = _flags(given | {"offload": option.offload}) + (sampling or [])
    generate = shlex.join(["dqc", "generate", model, *flags, "--prompt", "TEXT", "-o", "FILE"])
    return {"command": command, "load": load, "generate": None if sampling is None else generate}


def _flags(keywords: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in keywords.items():
        if name == "components":
            flags += [word for pair in value.items() for word in ("--with", "=".join(pair))]
        elif value is not None:
            flags += [
                word for item in (value if isinstance(value, list) else [value]) for word in (f"--{name}", str(item))
            ]
    return flags


def _print(console: Console, result: Fit, usage: dict[str, str | None], written: Path | None) -> None:
    best, card = result.options[0], result.card
    has_decoder = any(_component_setting(option, is_autoencoder=True) for option in result.options)
    columns = {"Text encoder": False} | ({"VAE": True} if has_decoder else {})
    print_table(
        console,
        ["Denoiser", *columns, "Offload", "Weights", "Peak VRAM", "RAM", "Bus/step", "Fits", "Native"],
        (
            [
                _label(option.recipe),
                *(_label(_component_setting(option, is_autoencoder)) for is_autoencoder in columns.values()),
                option.offload,
                *map(_size, [option.weight_bytes, option.peak_bytes, option.ram_bytes, option.bus_bytes_per_step]),
                "yes" if option.fits else "no",
                {True: "yes", False: "emulated", None: "?"}[option.native],
            ]
            for option in result.options
        ),
    )
    size = ", ".join(f"{name}={value}" for name, value in result.arguments.items()) or "the pipeline's default size"
    weights = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in best.components.items())
    notes = [f"The first row's weights: {weights}.", f"The peaks are estimates, in {result.dtype} at {size}."]
    print_notes(console, [*notes, *result.notes])
    room = format_bytes(card.vram_bytes) + (f" ({card.name})" if card.name else "")
    if card.ram_bytes is not None:
        room += f" with {format_bytes(card.ram_bytes)} of RAM"
    if not best.fits:
        lines = [result.shortfall()]
    else:
        lines = [f"Recommended for {room}: the first row." + (f" Wrote its recipe to {written}." if written else "")]
        if best.ram_bytes and card.ram_bytes is None:
            lines.append(f"It needs {format_bytes(best.ram_bytes)} of free RAM. If you have less, pass --ram.")
        lines += [f"  {line}" for line in usage.values() if line]
    console.print("\n".join(lines), soft_wrap=True)


def _size(nbytes: int) -> str:
    return format_bytes(nbytes) if nbytes else "-"


def _component_setting(option: Option, is_autoencoder: bool) -> dict[str, Any] | None:
    """All the text encoders share one, and so do all the autoencoders."""
    settings = option.recipe.get("components", {}).items()
    return next((setting for name, setting in settings if (name in option.autoencoders) == is_autoencoder), None)


def _label(setting: dict[str, Any] | None) -> str:
    if setting is None or setting["method"] == "none":
        return "as it is"
    return setting["method"] + (" weight-only" if "activations" in setting else "")
