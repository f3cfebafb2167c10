"""The step cache against just taking fewer steps, and against diffusers' caches. It downloads ddpm-cifar10-32.

Scores are mean PSNR against the same 28 steps with none skipped, in FP32, before pixels are rounded to 8 bits.
The samples are none that the defaults were chosen on.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

import dqc
from benchmarks.fidelity import DDPM
from benchmarks.speedups import toy_prompts
from dqc.speedups import SPEEDUPS
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX

STEPS = 28
# Seeds, and for the toy its prompts.
FIRST_SEARCHED, FIRST_UNSEEN, NEGATIVE = 50, 100, 255
SAMPLERS = {
    "Euler": diffusers.EulerDiscreteScheduler,
    "DDIM": diffusers.DDIMScheduler,
    "UniPC": diffusers.UniPCMultistepScheduler,
    "DPM++": diffusers.DPMSolverMultistepScheduler,
    "LMS": diffusers.LMSDiscreteScheduler,
}
STABLE_DIFFUSION = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


class Unet:
    shape = (3, 32, 32)

    def __init__(self) -> None:
        self.denoiser = dqc.load(DDPM).unet.to(memory_format=torch.channels_last)

    def scheduler(self, name: str, steps: int) -> Any:
        scheduler = SAMPLERS[name]()
        scheduler.set_timesteps(steps)
        return scheduler

    def output(self, latents: Tensor, timestep: Tensor, scheduler: Any, seeds: list[int]) -> Tensor:
        return self.denoiser(latents.contiguous(memory_format=torch.channels_last), timestep).sample

    def decode(self, latents: Tensor) -> Tensor:
        return latents.clamp(-1, 1)


class Toy(torch.nn.Module):
    """DDIM and LMS know no flows, so for them it returns the noise. It is its own denoiser, to be cached as such."""

    shape = (64, 32)

    def __init__(self) -> None:
        super().__init__()
        self.pipe = dqc.load(TOY_FLUX, dtype="float32")
        self.text, self.pooled, self.text_ids = self.pipe.encode_prompt(toy_prompts(256), None, max_sequence_length=16)
        self.ids = self.pipe._prepare_latent_image_ids(1, 8, 8, "cpu", torch.float32)

    @property
    def denoiser(self) -> Toy:
        return self

    def scheduler(self, name: str, steps: int) -> Any:
        if name == "Euler":
            scheduler = type(self.pipe.scheduler).from_config(self.pipe.scheduler.config)
            scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
            return scheduler
        flow = {"use_flow_sigmas": True, "flow_shift": 2.0, "prediction_type": "flow_prediction"}
        settings = {"DDIM": STABLE_DIFFUSION | {"clip_sample": False}, "LMS": STABLE_DIFFUSION}.get(name, flow)
        scheduler = SAMPLERS[name](**settings)
        scheduler.set_timesteps(steps)
        return scheduler

    def output(self, latents: Tensor, timestep: Tensor, scheduler: Any, seeds: list[int]) -> Tensor:
        return self(latents, float(timestep), scheduler, self.text[seeds], self.pooled[seeds])

    def forward(self, latents: Tensor, time: float, scheduler: Any, context: Tensor, pooled: Tensor) -> Tensor:
        share, predicts_noise = time / 1000, scheduler.config.get("prediction_type") == "epsilon"
        if predicts_noise:
            sigma = float(np.interp(time, range(1000), (1 / scheduler.alphas_cumprod - 1).sqrt()))
            share, latents = sigma / (1 + sigma), latents * (1 + sigma**2) ** 0.5 / (1 + sigma)
        times = torch.full((len(latents),), share)
        velocity = self.pipe.transformer(latents, context, pooled, times, self.ids, self.text_ids).sample
        return latents + (1 - share) * velocity if predicts_noise else velocity

    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe.vae
        latents = self.pipe._unpack_latents(latents, 64, 64, 4) / vae.config.scaling_factor + vae.config.shift_factor
        return vae.decode(latents).sample.clamp(-1, 1)


@dataclass(frozen=True)
class Case:
    model: Toy | Unet
    sampler: str
    # Away from a negative prompt.
    guidance: float = 1

    def __str__(self) -> str:
        return f"{type(self.model).__name__}, {self.sampler}, guidance {self.guidance:g}"

    def paint(self, seeds: range, steps: int = STEPS, setting: Any = None) -> Tensor:
        model, scheduler = self.model, self.model.scheduler(self.sampler, steps)
        SPEEDUPS["step_cache"].apply(model.denoiser, setting)
        noise = [torch.randn(model.shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        latents = torch.stack(noise) * getattr(scheduler, "init_noise_sigma", 1)
        for index, timestep in enumerate(scheduler.timesteps):
            scaled = getattr(scheduler, "scale_model_input", lambda latents, _: latents)(latents, timestep)
            with dqc.denoising_step(index, steps, scheduler=scheduler):
                output = model.output(scaled, timestep, scheduler, list(seeds))
                if self.guidance != 1:
                    negative = model.output(scaled, timestep, scheduler, [NEGATIVE] * len(seeds))
                    output = negative.lerp(output, self.guidance)
            latents = scheduler.step(output, timestep, latents)[0]
        return model.decode(latents)

    def scores(self, seeds: range, steps: int = STEPS, setting: Any = None) -> Tensor:
        return psnr(self.paint(seeds, steps, setting), _exact(self, seeds))

    def searched(self, count: int, samples: int) -> Any:
        """As `dqc tune` searches, on other samples: a few to find a schedule, and `samples` to accept it."""

        @functools.cache
        def score(seed: int, text: str) -> float:
            return float(self.scores(range(seed, seed + 1), setting=speedup.parse(text)))

        def trial(setting: Any, tried: int) -> float:
            text = repr(setting).replace("(", "[").replace(")", "]")
            return -sum(score(FIRST_SEARCHED + number, text) for number in range(tried)) / tried

        speedup, even = SPEEDUPS["step_cache"], count / STEPS
        found = speedup.search(even, count, [self.model.denoiser], trial)[:1]
        seeds = range(FIRST_SEARCHED, FIRST_SEARCHED + samples)
        return max([even, *found], key=lambda setting: float(self.scores(seeds, setting=setting).mean()))


@functools.cache
def _exact(case: Case, seeds: range) -> Tensor:
    return case.paint(seeds)


def psnr(pictures: Tensor, expected: Tensor) -> Tensor:
    return -10 * ((pictures - expected) / 2).square().flatten(1).mean(1).log10()


def against_fewer_steps(case: Case, seeds: range, counts: Sequence[int]) -> Iterator[str]:
    """The gain has its standard error."""
    for count in counts:
        cached, fewer = case.scores(seeds, setting=count / STEPS), case.scores(seeds, count)
        gain = cached - fewer
        yield (
            f"{case}, {count:2} steps: {cached.mean():.1f} dB, just fewer {fewer.mean():.1f}, "
            f"gain {gain.mean():+.1f} ± {gain.std() / len(gain) ** 0.5:.1f}"
        )


def searched(case: Case, seeds: range, counts: Sequence[int]) -> Iterator[str]:
    for count in counts:
        found = case.searched(count, len(seeds))
        even, best = (case.scores(seeds, setting=setting).mean() for setting in (count / STEPS, found))
        yield f"{case}, {count:2} steps: even {even:.1f} dB, searched {best:.1f} with {found}"


def peers(seeds: range, guidance: float) -> Iterator[str]:
    """In the toy's own pipeline, a prompt at a time. Steps are the blocks that ran, over those of a whole step."""
    pipe = dqc.load(TOY_FLUX, dtype="float32")
    blocks_run: list[None] = []
    model, prompts = pipe.transformer, toy_prompts(256)
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    for block in blocks:
        block.attn.norm_q.register_forward_hook(lambda *unused: blocks_run.append(None))
    pipe.set_progress_bar_config(disable=True)
    _tell_the_step(pipe)
    arguments = dict(TOY_ARGUMENTS, output_type="pt")
    if guidance != 1:
        arguments |= {"negative_prompt": prompts[NEGATIVE], "true_cfg_scale": guidance}

    def paint(seed: int, steps: int = STEPS) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return 2 * pipe(prompts[seed], num_inference_steps=steps, generator=generator, **arguments).images - 1

    def line(name: str, steps: int = STEPS) -> str:
        blocks_run.clear()
        scores = psnr(torch.cat([paint(seed, steps) for seed in seeds]), expected)
        computed = STEPS * len(blocks_run) / all_blocks
        return f"guidance {guidance:g}, {name:32} {computed:4.1f} steps  {scores.mean():.1f} dB"

    expected = torch.cat(list(map(paint, seeds)))
    all_blocks = len(blocks_run)
    model.enable_cache(diffusers.MagCacheConfig(calibrate=True))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        paint(FIRST_SEARCHED)
    model.disable_cache()
    ratios = [float(word) for word in re.findall(r"\[([\d., ]+)\]", printed.getvalue())[0].split(",")]
    for name, config in _peer_configs(pipe, ratios):
        model.enable_cache(config)
        yield line(name)
        model.disable_cache()
    yield line("just fewer steps", 9)
    for count in (7, 9):
        dqc.quantize(pipe, {"method": "none", "step_cache": count / STEPS})
        yield line("dqc")


def _peer_configs(pipe: Any, ratios: list[float]) -> Iterator[tuple[str, Any]]:
    """Each set to compute about 9 steps, by skipping more than its defaults allow."""

    def as_video(module: Any, args: Any, kwargs: Any) -> list[Tensor]:
        return list(pipe._unpack_latents(kwargs["hidden_states"], 64, 64, 4)[:, :, None])

    lite = {"disable_cache_before_step": 2, "use_lite_mode": True, "taylor_factors_dtype": torch.float32}
    yield "TaylorSeer, lite, every 4", diffusers.TaylorSeerCacheConfig(cache_interval=4, **lite)
    yield "MagCache 0.5, 2 in a row", diffusers.MagCacheConfig(0.5, 2, 0.04, STEPS, ratios)
    for limit in (0.3, 0.45):
        sea = diffusers.SeaCacheConfig(limit, max_consecutive_cached=0, power_exp=2, raw_vision_callback=as_video)
        yield f"SeaCache {limit}", sea


def _tell_the_step(pipe: Any) -> None:
    """FluxPipeline does not tell SeaCache which step it is, and then that skips nothing."""
    context = pipe.transformer.cache_context

    def with_step(name: str, **given: Any) -> Any:
        index = pipe.scheduler.step_index or 0
        step = {"step_index": index, "sigma": float(pipe.scheduler.sigmas[index]), "num_inference_steps": STEPS}
        return context(name, **given | step)

    pipe.transformer.cache_context = with_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("fewer", "searched", "peers"))
    parser.add_argument("--model", choices=("toy", "unet"), default="toy")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--guidance", nargs="+", type=float, default=[1, 4], help="The UNet takes no prompt.")
    parser.add_argument("--counts", nargs="+", type=int, default=range(5, 15), help="Of computed steps.")
    parser.add_argument("--samples", type=int, default=16)
    options = parser.parse_args()
    seeds = range(FIRST_UNSEEN, FIRST_UNSEEN + options.samples)
    torch.set_grad_enabled(False)
    if options.table == "peers":
        tables = (peers(seeds, guidance) for guidance in options.guidance)
    else:
        model, scales = (Toy(), options.guidance) if options.model == "toy" else (Unet(), [1])
        table = searched if options.table == "searched" else against_fewer_steps
        cases = (Case(model, sampler, guidance) for guidance in scales for sampler in options.samplers)
        tables = (table(case, seeds, options.counts) for case in cases)
    for lines in tables:
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
