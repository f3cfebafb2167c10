"""dqc generate"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dqc.cli import options
from dqc.cli.session import session
from dqc.tools.runs.options import LoadingOptions, SamplingOptions

SAMPLING = SamplingOptions.heading


@options.with_flags(options.Speedups, options.Inputs, SamplingOptions, LoadingOptions)
def generate(
    model: options.Model,
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="png, webp, jpg, mp4, mkv, wav or flac. Several get numbers.")
    ],
    method: options.Method = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A YAML or JSON recipe.")] = None,
    vram: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 12GB: take the recipe and offloading that `fit` would.")
    ] = None,
    weight_only: options.WeightOnly = False,
    compile: Annotated[bool, Option("--compile", help="Compile the blocks, which pays over many steps.")] = False,
    force: Annotated[bool, Option("--force", help="Replace files of these names.")] = False,
    seed: Annotated[int, Option(metavar="N", help="The first seed.", rich_help_panel=SAMPLING)] = 0,
    fps: Annotated[
        float | None, Option(metavar="N", help="Where the model states none. Default: 16.", rich_help_panel=SAMPLING)
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **flags: Any,
) -> None:
    """Make pictures, clips or sound, and write them with their settings."""
    with session(as_json, debug, after_interrupt="The files that were finished are kept.") as current:
        chosen = None
        speedups = options.take(options.Speedups, flags)
        if method or recipe or weight_only or any(value is not None for value in speedups.values()):
            changes = speedups | {"activations": "none" if weight_only else None}
            usual_method = None if recipe or weight_only else "none"
            chosen = options.recipe_from_flags(method or usual_method, recipe, None, **changes)
        keywords = options.input_keywords(flags)
        from dqc.tools.generate import run

        def announce(line: str) -> None:
            if not as_json:
                current.show(None, lambda console: console.print(line, soft_wrap=True))

        keywords |= {"seed": seed, "vram": vram, "fps": fps, "compile": compile, "force": force}
        files = run.generate(model, chosen, out=out, announce=announce, **keywords)
        current.show({"files": [asdict(file) | {"path": str(file.path)} for file in files]}, lambda console: None)
