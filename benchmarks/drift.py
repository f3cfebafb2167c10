"""How far compiling alone moves the toy FLUX's pictures, with and without Inductor's `emulate_precision_casts`."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import torch

import dqc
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


def main() -> None:
    for name, recipe in RECIPES.items():
        eager = pictures(dqc.load(TOY_FLUX, recipe))
        for emulate in (False, True):
            pipe = dqc.load(TOY_FLUX, recipe)
            dqc.compile_blocks(pipe, options={"emulate_precision_casts": emulate})
            score = fmean(Psnr().measure(a, b)[0] for a, b in zip(eager, pictures(pipe), strict=True))
            print(f"{name}, emulate_precision_casts={emulate}: PSNR {score:.1f} dB against eager", flush=True)


if __name__ == "__main__":
    main()
