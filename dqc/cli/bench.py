"""dqc bench"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from dqc.cli import options
from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import session
from dqc.io.sizes import format_bytes

if TYPE_CHECKING:
    from dqc.tools.bench.run import Benchmark


def bench(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A pipeline, or a shape: flux, flux-small, flux-tiny, qwen-image, wan.")
    ] = "flux-small",
    method: Annotated[
        list[str] | None, Option("--method", "-m", help="A method or a recipe file; repeatable. Default: all.")
    ] = None,
    weight_only: options.WeightOnly = False,
    compile: Annotated[bool, Option("--compile", help="Also time everything compiled.")] = False,
    peers: Annotated[bool, Option(help="Include torchao and SDNQ, if they are installed.")] = True,
    dtype: Annotated[str | None, Option(help="Of activations. Default: float32 on a CPU, else bfloat16.")] = None,
    blocks: Annotated[int | None, Option(metavar="N", help="Cut a shape down to this many blocks.")] = None,
    rounds: Annotated[int, Option(metavar="N", help="Timed turns for each contender.")] = 7,
    height: options.Side = None,
    width: options.Side = None,
    arg: options.PipelineArgument = None,
    components: options.Components = None,
    device: options.Device = None,
    backend: options.Backend = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Time one forward of the denoiser with each method, beside the unquantized model and other tools."""
    with session(as_json, debug) as current:
        from dqc.planning.recipe import Recipe
        from dqc.quant_methods import METHODS
        from dqc.tools.bench import run

        recipes = {Path(name).name: Recipe.of(name) for name in method or METHODS}
        if weight_only:
            recipes = {
                f"{name} weight-only": r.model_copy(update={"activations": "none"}) for name, r in recipes.items()
            }
        result = run.bench(
            model,
            recipes,
            dtype=dtype,
            device=device,
            compile=compile,
            peers=None if peers else (),
            rounds=rounds,
            blocks=blocks,
            backend=backend,
            components=components,
            arguments=options.pipeline_arguments(arg, height=height, width=width),
        )
        current.show(result.model_dump(mode="json"), lambda console: print_benchmark(console, result))


def print_benchmark(console: Console, result: Benchmark) -> None:
    baselines = list(result.rows[0].speedup)
    print_table(
        console,
        ["", "Median", "Range", *(f"× {name}" for name in baselines), "Error", "Weights", "Peak memory"],
        (
            [
                row.name,
                f"{row.timing.seconds * 1e3:.1f} ms",
                f"{row.timing.fastest * 1e3:.1f}–{row.timing.slowest * 1e3:.1f}",
                *(f"{row.speedup[name]:.2f}" for name in baselines),
                f"{row.relative_error:.2%}",
                format_bytes(row.weight_bytes),
                format_bytes(row.peak_memory_bytes),
            ]
            for row in result.rows
            if row.timing
        ),
    )
    print_notes(console, (f"{row.name} failed. {row.failure}" for row in result.rows if row.failure))
    console.print(f"{result.workload}; {result.dtype} activations; {result.environment['hardware']}", soft_wrap=True)
