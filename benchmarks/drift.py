"""How far compiling alone moves the toy FLUX's pictures, with and without Inductor's `emulate_precision_casts`."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import torch

import dqc
from benchmarks.table import Table, run
from dqc.checkpoint.source import Source
from dqc.generation.generator import Generator
from dqc.generation.media import Media
from dqc.generation.sampling import Sampling
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS, TOY_STEPS
from dqc.tools.metrics.pixels import Psnr

RECIPES = {
    "none": dqc.Recipe(method="none"),
    "int8": dqc.Recipe(method="int8"),
    "int8, unrotated": dqc.Recipe.of({"method": "int8", "rotation": False}),
}


def pictures(pipe: Any) -> list[Media]:
    sampling = Sampling.of(Source.open(TOY_FLUX), TOY_PROMPTS, seeds=2, steps=TOY_STEPS, arguments=TOY_ARGUMENTS)
    generator = Generator(pipe, sampling, pipe.device, torch.bfloat16)
    return [generator.generate(sample).media for sample in sampling.samples]


def drift() -> Table:
    rows: dict[str, dict[str, str]] = {name: {} for name in RECIPES}
    for name, recipe in RECIPES.items():
        eager = pictures(dqc.load(TOY_FLUX, recipe))
        for column, emulate in (("Inductor's default", False), ("dqc", True)):
            pipe = dqc.load(TOY_FLUX, recipe)
            dqc.compile_blocks(pipe, options={"emulate_precision_casts": emulate})
            score = fmean(Psnr().measure(a, b)[0] for a, b in zip(eager, pictures(pipe), strict=True))
            rows[name][column] = f"{score:.1f}"
    return Table(method="The toy's mean PSNR in dB, compiled against eager, in BF16.", subject="Method", rows=rows)


if __name__ == "__main__":
    run(drift)
