"""What quantized attention costs in fidelity, and what `dqc tune --goal speed` gains.

It downloads dinov2-small and ddpm-cifar10-32.
"""

from __future__ import annotations

import argparse
import copy
import random
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from skimage import data, transform
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import dqc
from benchmarks.fidelity import DDPM, decibels
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX
from dqc.tools.tune import page
from training.scenes import COLORS, GROUNDS, POSITIONS, SHAPES, TEXTURES

DINO = "facebook/dinov2-small"
STEPS = 28
# At the toy's width, neither quantized weights nor quantized attention win.
CACHE_ALONE: dict[str, Any] = {"recipe": "none", "attention": "none"}


class SageAttention1(TorchFunctionMode):
    """Its numerics: K's mean removed, one INT8 scale for 128 queries and for 64 keys, and P·V in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})

        def rounded(tokens: torch.Tensor, block: int) -> torch.Tensor:
            scaled = ((part, part.abs().amax((2, 3), keepdim=True) / 127) for part in tokens.split(block, 2))
            return torch.cat([(part / scale).round() * scale for part, scale in scaled], 2)

        query, key, value = args[:3]
        logits = rounded(query, 128) @ rounded(key - key.mean(2, keepdim=True), 64).mT * query.shape[3] ** -0.5
        weights = (logits - logits.amax(3, keepdim=True)).exp()
        return weights.bfloat16().float() @ value.bfloat16().float() / weights.sum(3, keepdim=True)


def attention(count: int) -> Iterator[str]:
    """Signal-to-noise of the last hidden state, in an FP32 model with every attention quantized."""
    model = transformers.AutoModel.from_pretrained(DINO)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for name in ("astronaut", "coffee", "chelsea")[:count]:
        pixels = torch.tensor(transform.resize(getattr(data, name)(), (224, 224)), dtype=torch.float32)
        expected = model(photograph := ((pixels - mean) / deviation).permute(2, 0, 1)[None])[0]
        with SageAttention1():
            scores = {"SageAttention 1": decibels(expected, model(photograph)[0])}
        for mode in ("int8", "fp8"):
            dqc.quantize(ours := copy.deepcopy(model), {"method": "none", "attention": mode})
            scores[mode] = decibels(expected, ours(photograph)[0])
        yield f"{name:10} " + ", ".join(f"{label} {score:.1f} dB" for label, score in scores.items())


def toy_prompts(count: int) -> list[str]:
    draw, parts = random.Random(1), [list(options) for options in (COLORS, TEXTURES, SHAPES, POSITIONS, GROUNDS)]
    return ["a {} {} {} at the {} on {}".format(*map(draw.choice, parts)) for _ in range(count)]


def _tuned(model: Any, **options: Any) -> Iterator[str]:
    tuning = dqc.tune(model, goal="speed", steps=STEPS, **options)
    for table in page.tables(tuning):
        yield from (" | ".join(row) for row in (table.header, *table.rows))
    yield from (*tuning.notes, f"{page.verdict(tuning)} {tuning.recipe.to_dict()}, tuned in {tuning.seconds:.0f} s")


def tune_toy(count: int) -> Iterator[str]:
    yield from _tuned(TOY_FLUX, prompts=toy_prompts(4 * count), min_psnr=45, arguments=TOY_ARGUMENTS, **CACHE_ALONE)


def tune_compiled_toy(count: int) -> Iterator[str]:
    yield from _tuned(TOY_FLUX, prompts=toy_prompts(4 * count), min_psnr=45, arguments=TOY_ARGUMENTS, compile=True)


def tune_guided_toy(count: int) -> Iterator[str]:
    guided = TOY_ARGUMENTS | {"negative_prompt": toy_prompts(256)[-1], "true_cfg_scale": 3.0}
    yield from _tuned(TOY_FLUX, prompts=toy_prompts(4 * count), min_psnr=38, arguments=guided, **CACHE_ALONE)


def tune_unet(count: int) -> Iterator[str]:
    yield from _tuned(DDPM, seeds=count, max_lpips=0.01, scheduler="DDIMScheduler")


def main() -> None:
    parts = {part.__name__: part for part in (attention, tune_toy, tune_compiled_toy, tune_guided_toy, tune_unet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--samples", type=int, default=8, help="For the UNet. The toy gets four times as many.")
    arguments = parser.parse_args()
    with torch.no_grad():
        for name in arguments.only:
            print(f"# {name}")
            for line in parts[name](arguments.samples):
                print(line, flush=True)


if __name__ == "__main__":
    main()
