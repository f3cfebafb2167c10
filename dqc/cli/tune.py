"""dqc tune"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from dqc.cli import options
from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import GATE_FAILED, command_line, session


def tune(
    model: options.Model,
    out: Annotated[Path, Option("--out", "-o", metavar="RECIPE", help="The recipe's file. Its report goes beside it.")],
    goal: Annotated[str, Option(help="size: the smallest recipe within the budget. speed: the fastest.")] = "size",
    method: options.Method = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A recipe to start from.")] = None,
    weight_only: options.WeightOnly = False,
    attention: Annotated[str | None, Option(metavar="MODE", help="Fix it: int8, fp8 or none.")] = None,
    step_cache: Annotated[str | None, Option(metavar="SHARE", help="Fix it: 0.5, a list, or none.")] = None,
    compile: Annotated[bool, Option("--compile", help="For speed: time compiled blocks.")] = False,
    fused: Annotated[bool, Option("--fused", help="Treat Q, K and V alike, for servers that fuse them.")] = False,
    force: options.Force = False,
    max_lpips: options.Gate = None,
    min_ssim: options.Gate = None,
    min_psnr: options.Gate = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Of all the pipeline's weights: 9GB.", rich_help_panel=options.GATES)
    ] = None,
    prompts: options.PromptFile = None,
    prompt: options.Prompt = None,
    seeds: options.Seeds = None,
    steps: options.Steps = None,
    scheduler: options.Scheduler = None,
    height: options.Side = None,
    width: options.Side = None,
    image: options.Picture = None,
    arg: options.PipelineArgument = None,
    dtype: options.Dtype = "bfloat16",
    lpips_weights: options.LpipsWeights = None,
    lpips_size: options.LpipsSize = None,
    lpips_network: options.LpipsNetwork = None,
    lora: options.Lora = None,
    device: options.Device = None,
    offload: options.Offload = "auto",
    backend: options.Backend = None,
    revision: options.Revision = None,
    variant: options.Variant = None,
    offline: options.Offline = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Find the smallest or the fastest recipe within a quality budget, or the most faithful one within a size."""
    with session(as_json, debug) as current:
        base = None
        if method or recipe or weight_only:
            base = options.recipe_from_flags(method, recipe, None, activations="none" if weight_only else None)
        from dqc.tools.tune import output, page, run

        tuning = run.tune(
            model,
            base,
            options.all_prompts(prompts, prompt),
            max_lpips=max_lpips,
            min_ssim=min_ssim,
            min_psnr=min_psnr,
            max_size=max_size,
            fused=fused,
            out=out,
            force=force,
            seeds=seeds,
            steps=steps,
            scheduler=scheduler,
            arguments=options.pipeline_arguments(arg, height=height, width=width, image=image),
            dtype=dtype,
            device=device,
            backend=backend,
            lpips_weights=lpips_weights,
            lpips_size=lpips_size,
            distributed=True,
            revision=revision,
            variant=variant,
            local_files_only=offline,
            command=command_line(),
            goal=goal,
            compile=compile,
            attention=attention,
            step_cache=step_cache,
            lora=lora,
            offload=offload,
            lpips_network=lpips_network,
        )

        def for_people(console: Console) -> None:
            for table in reversed(page.tables(tuning)):
                print_table(console, table.header, table.rows)
            print_notes(console, tuning.notes)
            console.print(page.verdict(tuning), style="bold", soft_wrap=True)
            console.print(f"Recipe: {out}\nReport: {output.report_path(out)}", soft_wrap=True)

        current.show(tuning.to_dict(), for_people)
        if not tuning.passed:
            raise typer.Exit(GATE_FAILED)
