"""The main job, on a toy FLUX that ships with dqc."""

from __future__ import annotations

from pathlib import Path

from dqc.backends.hardware import best_device
from dqc.loading.file_to_file import quantize_files
from dqc.planning.recipe import Recipe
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
DISCLAIMER = (
    "This model is a toy: a real FluxPipeline of 2.6 million parameters, trained on drawn shapes. It shows how dqc "
    "works; its scores and speeds say nothing about FLUX.1."
)


def run_demo(out: Path, compile: bool, command: str | None = None) -> Report:
    notes = [DISCLAIMER]
    if compile and best_device().type == "cpu" and not cxx_compiler():
        compile = False
        notes.append("Nothing was compiled, because there is no C++ compiler. Install g++ or clang to see that part.")
    quantize_files(TOY_FLUX, Recipe.of("int8"), out / CHECKPOINT, force=True)
    return compare(
        TOY_FLUX,
        # Weight-only blocks share most of int8's compiled kernels, which keeps the demo short.
        {"int8": out / CHECKPOINT, "mxfp4 weights": Recipe(method="mxfp4", activations="none")},
        TOY_PROMPTS,
        out=out / REPORT,
        steps=TOY_STEPS,
        arguments=TOY_ARGUMENTS,
        compile=compile,
        cache=False,
        local_files_only=True,
        command=command,
        notes=notes,
    )
