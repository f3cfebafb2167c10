"""dqc quantize"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from dqc.cli import options
from dqc.cli.printing import print_plan
from dqc.cli.session import session
from dqc.errors import DqcError
from dqc.io.sizes import parse_bytes

Patterns = list[str] | None


@options.with_flags(options.Speedups)
def quantize(
    model: options.Model,
    method: options.Method = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A YAML or JSON recipe.")] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="A folder, or for comfyui a file.")] = None,
    weight_only: options.WeightOnly = False,
    activations: Annotated[str | None, Option(help="Their method, such as mxfp8 beside mxfp4.")] = None,
    granularity: Annotated[str | None, Option(help="fp8's scales: channel, tensor or block.")] = None,
    scale_rounding: Annotated[str | None, Option(help="MX scales: best, up or floor.")] = None,
    rotation: Annotated[bool | None, Option(help="A Hadamard rotation. Default: for int8.")] = None,
    fold_modulation: Annotated[bool | None, Option(help="Shrink layers that see only the time. Default: on.")] = None,
    include: Annotated[Patterns, Option(metavar="GLOB", help="Quantize these layers only; repeatable.")] = None,
    ignore: Annotated[Patterns, Option(metavar="GLOB", help="Leave these layers alone; repeatable.")] = None,
    lora: options.Lora = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, reading no weights.")] = False,
    layers: Annotated[bool, Option("--layers", help="Print a row for every layer.")] = False,
    layout: Annotated[str, Option("--format", help="dqc, comfyui, vllm-omni, modelopt, compressed-tensors.")] = "dqc",
    dtype: Annotated[
        str | None, Option(help="For what stays unquantized. Default: as stored. By component: bf16,vae=fp32.")
    ] = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="Such as 500MB.")] = "5GB",
    report: Annotated[
        Path | None, Option(metavar="FOLDER", help="Put this report's scores and pictures on the model card.")
    ] = None,
    force: options.Force = False,
    device: options.Device = None,
    offload: options.Offload = "auto",
    revision: options.Revision = None,
    variant: options.Variant = None,
    subfolder: options.Subfolder = None,
    config: options.Config = None,
    components: options.Components = None,
    workflow: options.Workflow = None,
    offline: options.Offline = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **speedups: str | None,
) -> None:
    """Quantize a model from file to file, in memory that does not grow with it."""
    with session(as_json, debug) as current:
        if out is None and not dry_run:
            raise DqcError("There is nowhere to write. Pass -o FOLDER, or --dry-run to see the plan.")
        if weight_only and activations:
            raise DqcError("--weight-only and --activations contradict each other. Keep one.")
        chosen = options.recipe_from_flags(
            method,
            recipe,
            ignore,
            activations="none" if weight_only else activations,
            granularity=granularity,
            scale_rounding=scale_rounding,
            rotation=rotation,
            include=include,
            fold_modulation=fold_modulation,
            **speedups,
        )
        from dqc.checkpoint.location import HubOptions
        from dqc.loading.file_to_file import quantize_files

        prove = None
        if report:
            from dqc.tools.report.proof import proof_from

            prove = partial(proof_from, report)
        plan = quantize_files(
            model,
            chosen,
            None if dry_run else out,
            HubOptions(revision, variant, subfolder, None, offline, None, config, workflow, components),
            dtype=dtype,
            device=device,
            lora=lora,
            layout=layout,
            force=force,
            offload=offload,
            shard_bytes=parse_bytes(max_shard_size),
            prove=prove,
        )

        def for_people(console: Console) -> None:
            print_plan(console, plan, layers)
            console.print("Dry run: nothing was written." if dry_run else f"Wrote {out}", soft_wrap=True)

        current.show({"out": None if dry_run else str(out), **plan.to_dict()}, for_people)
