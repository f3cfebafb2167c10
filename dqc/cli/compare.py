"""dqc compare"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer import Argument, Option

from dqc.cli import options
from dqc.cli.printing import print_report
from dqc.cli.session import GATE_FAILED, Session, command_line, session
from dqc.errors import DqcError

if TYPE_CHECKING:
    from dqc.tools.report.schema import Report


def compare(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder, or a folder of pictures.")],
    candidates: Annotated[list[str], Argument(metavar="CANDIDATE...", help="Methods, recipe files or checkpoints.")],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The report's folder.")],
    compile: Annotated[bool, Option("--compile", help="Also run each model compiled, and judge that.")] = False,
    compile_fallback: Annotated[
        bool, Option("--compile-fallback", help="Run blocks that fail to compile eagerly.")
    ] = False,
    probes: Annotated[int, Option(metavar="N", help="Samples that also get trajectories and baselines.")] = 4,
    cache: Annotated[bool, Option(help="Keep and reuse the reference's outputs.")] = True,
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
    max_lpips: options.Gate = None,
    min_ssim: options.Gate = None,
    min_psnr: options.Gate = None,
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
    """Generate with a model and with each candidate, and report how far the pictures moved."""
    with session(as_json, debug) as current:
        texts = options.all_prompts(prompts, prompt)
        arguments = options.pipeline_arguments(arg, height=height, width=width, image=image)
        from dqc.tools.compare import folders, run

        shared: dict[str, Any] = {
            "out": out,
            "max_lpips": max_lpips,
            "min_ssim": min_ssim,
            "min_psnr": min_psnr,
            "lpips_weights": lpips_weights,
            "lpips_size": lpips_size,
            "lpips_network": lpips_network,
            "command": command_line(),
        }
        if folders.holds_pictures(model):
            if texts or arguments or seeds or steps or scheduler or compile or lora:
                raise DqcError(f"{model} holds pictures, so nothing is generated. Leave out the sampling flags.")
            report = folders.compare_folders(model, candidates, **shared)
        else:
            report = run.compare(
                model,
                candidates,
                texts,
                seeds=seeds,
                steps=steps,
                scheduler=scheduler,
                arguments=arguments,
                dtype=dtype,
                lora=lora,
                device=device,
                offload=offload,
                backend=backend,
                compile=compile or compile_fallback,
                compile_fallback=compile_fallback,
                probes=probes,
                cache=cache,
                distributed=True,
                revision=revision,
                variant=variant,
                local_files_only=offline,
                **shared,
            )
        conclude(current, report, out)


def conclude(current: Session, report: Report, out: Path) -> None:
    def for_people(console: Console) -> None:
        print_report(console, report)
        console.print(f"Report: {out / 'report.html'}", soft_wrap=True)

    current.show(report.to_dict(), for_people)
    if not report.passed:
        raise typer.Exit(GATE_FAILED)
