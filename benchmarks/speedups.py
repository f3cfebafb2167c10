"""What quantized attention and the step cache cost in fidelity, and what `dqc tune --goal speed` gains.

It downloads dinov2-small and ddpm-cifar10-32. The step cache's samples are none that its design was chosen on.
"""

from __future__ import annotations

import argparse
import copy
import random
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import diffusers
import numpy as np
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
STEPS, CALLS = 28, (14, 9)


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


def _scored(pipe: Any, last_layer: Any, arguments: dict[str, Any], peers: dict[str, Any]) -> Iterator[str]:
    """Mean PSNR against the same run with no step skipped: of the pixels as they are, and rounded to 8 bits."""
    calls: list[None] = []
    last_layer.register_forward_hook(lambda *unused: calls.append(None))
    pipe.set_progress_bar_config(disable=True)

    def paint(steps: int = STEPS) -> Any:
        calls.clear()
        return pipe(
            num_inference_steps=steps, generator=torch.Generator().manual_seed(7), output_type="np", **arguments
        )[0]

    def line(name: str, pictures: Any) -> str:
        errors = pictures - expected, ((pictures * 255).round() - (expected * 255).round()) / 255
        exact, rounded = (fmean(-10 * np.log10(np.square(e).mean((1, 2, 3)).clip(1e-10))) for e in errors)
        return f"{name:36} {len(calls):2} calls  {exact:.1f} dB  ({rounded:.1f} in 8 bits)"

    expected = paint()
    for name, config in peers.items():
        pipe.transformer.enable_cache(config)
        yield line(name, paint())
        pipe.transformer.disable_cache()
    for count in CALLS:
        yield line("just fewer steps", paint(count))
    for count in CALLS:
        dqc.quantize(pipe, {"method": "none", "step_cache": count / STEPS})
        yield line("dqc's step cache", paint())


def step_cache_toy(count: int) -> Iterator[str]:
    """diffusers' caches are for transformers alone. Their calls are those that reach the last block."""
    pipe = dqc.load(TOY_FLUX, dtype="float32")
    peers = {f"first-block cache at {limit}": diffusers.FirstBlockCacheConfig(threshold=limit) for limit in (0.1, 0.2)}
    for interval in (2, 4):
        peers[f"TaylorSeer, lite, every {interval}"] = diffusers.TaylorSeerCacheConfig(
            cache_interval=interval, disable_cache_before_step=2, use_lite_mode=True, taylor_factors_dtype=torch.float32
        )
    last_layer = pipe.transformer.single_transformer_blocks[-1].proj_mlp
    yield from _scored(pipe, last_layer, {"prompt": toy_prompts(4 * count), **TOY_ARGUMENTS}, peers)


def step_cache_unet(count: int) -> Iterator[str]:
    pipe = dqc.load(DDPM)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    yield from _scored(pipe, pipe.unet.conv_out, {"batch_size": count}, {})


def _tuned(model: Any, **options: Any) -> Iterator[str]:
    tuning = dqc.tune(model, goal="speed", steps=STEPS, **options)
    for table in page.tables(tuning):
        yield from (" | ".join(row) for row in (table.header, *table.rows))
    yield from (*tuning.notes, f"{page.verdict(tuning)} {tuning.recipe.to_dict()}, tuned in {tuning.seconds:.0f} s")


def tune_toy(count: int) -> Iterator[str]:
    prompts = toy_prompts(4 * count)
    for is_compiled in (True, False):
        yield "## compiled" if is_compiled else "## not compiled"
        yield from _tuned(TOY_FLUX, prompts=prompts, min_psnr=45, arguments=TOY_ARGUMENTS, compile=is_compiled)


def tune_unet(count: int) -> Iterator[str]:
    yield from _tuned(DDPM, seeds=count, max_lpips=0.01, scheduler="DDIMScheduler")


def main() -> None:
    parts = {part.__name__: part for part in (attention, step_cache_toy, step_cache_unet, tune_toy, tune_unet)}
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
