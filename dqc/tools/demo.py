"""The main job, on a toy FLUX that ships with dqc."""

from __future__ import annotations

import math
from pathlib import Path

import torch

from dqc.backends.choice import recommended_method
from dqc.backends.hardware import best_device, fastest_float
from dqc.loading.file_to_file import quantize_files
from dqc.planning.recipe import Recipe
from dqc.tools.bench.run import contenders, measure
from dqc.tools.bench.workloads import flux_block
from dqc.tools.compare import compare
from dqc.tools.doctor import cxx_compiler
from dqc.tools.report.schema import Report

TOY_FLUX = Path(__file__).with_name("toy_flux")
# The size and prompt length that it was trained for.
TOY_ARGUMENTS = {"height": 64, "width": 64, "max_sequence_length": 16}
TOY_STEPS = 8
TOY_PROMPTS = (
    "a red striped circle at the top left on sand",
    "a blue dotted square at the bottom right on sky",
    "a yellow plain triangle at the center on night",
    "a green checkered cross at the top right on wood",
    "a purple plain circle at the bottom left on grass",
    "a cyan striped square at the center on wood",
    "a red checkered triangle at the bottom right on grass",
    "a yellow dotted circle at the top right on night",
)
CHECKPOINT, REPORT = "int8", "report"
# As many as FLUX.1 takes. The step cache computes a quarter of them.
DEMO_STEPS, STEP_CACHE = 28, 0.25
MIN_PSNR = 35
BLOCK_ROUNDS = 3
DISCLAIMER = (
    "This model is a toy: a real FluxPipeline of 2.6 million parameters, trained on drawn shapes. It shows how dqc "
    "works; its scores and speeds say nothing about FLUX.1."
)


def run_demo(out: Path, compile: bool, command: str | None = None) -> Report:
    notes = [
        DISCLAIMER,
        time_real_block(best_device()),
        f"The step cache computes {STEP_CACHE:.0%} of the {DEMO_STEPS} steps, and predicts the others.",
    ]
    if compile and best_device().type == "cpu" and not cxx_compiler():
        compile = False
        notes.append("Nothing was compiled, because there is no C++ compiler. Install g++ or clang to see that part.")
    quantize_files(TOY_FLUX, Recipe.of("int8"), out / CHECKPOINT, force=True)
    # The step cache lies outside the blocks, so its candidates reuse the compiled kernels of the others.
    candidates = {
        "int8": out / CHECKPOINT,
        "step cache": Recipe(method="none").with_keys(step_cache=STEP_CACHE),
        "int8 + step cache": Recipe(method="int8").with_keys(step_cache=STEP_CACHE),
    }
    return compare(
        TOY_FLUX,
        candidates,
        TOY_PROMPTS,
        out=out / REPORT,
        steps=DEMO_STEPS,
        arguments=TOY_ARGUMENTS,
        compile=compile,
        min_psnr=MIN_PSNR,
        probes=2,
        cache=False,
        local_files_only=True,
        command=command,
        notes=notes,
    )


def time_real_block(device: torch.device) -> str:
    """The toy's layers are too narrow to gain from quantizing, so this says what a real model's would gain."""
    method, dtype = recommended_method(device) or "int8", fastest_float(device, torch.bfloat16)
    workload = flux_block(device, dtype)
    dense, quantized = measure(workload, list(contenders({method: Recipe.of(method)}, [dtype])), device, BLOCK_ROUNDS)
    if quantized.timing is None:
        return f"{workload.description} could not be timed in {method}. {quantized.failure}"
    return (
        f"{workload.description} runs {quantized.speedup[dense.name]:.2f}× as fast in {method} as in {dense.name} on "
        f"this machine, eagerly, and its output is off by {quantized.relative_error:.2%}. `dqc bench` times more."
    )


def sources_of_speed(report: Report) -> str:
    """Each factor is measured with those before it in place, so their product is the last candidate's speed-up."""
    eager, compiled = report.reference.eager, report.reference.compiled
    compiling = eager.seconds / compiled.seconds if eager and compiled else 1.0
    _, cached, both = (candidate.speedup or math.nan for candidate in report.candidates)
    factors = {"compiling": compiling} if compiled else {}
    factors |= {"the step cache": cached / compiling, "int8": both / cached}
    listed = ", ".join(f"{cause} {factor:.2f}×" for cause, factor in factors.items())
    return f"Where the speed comes from: {listed}."
