"""The step cache against just taking fewer steps, under five samplers. It downloads ddpm-cifar10-32.

Scores are mean PSNR against the same 28 steps with none skipped, in FP32, before pixels are rounded to 8 bits.
The samples are none that the defaults were chosen on.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import diffusers
import numpy as np
import torch
import typer
from torch import Tensor

import dqc
from benchmarks.fidelity import DDPM
from benchmarks.table import Table, run
from benchmarks.toy import FIRST_SEARCHED, FIRST_UNSEEN, NEGATIVE, STEPS, psnr, toy_prompts
from dqc.speedups import SPEEDUPS
from dqc.tools.demo import TOY_FLUX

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
        self.text, self.pooled, self.text_ids = self.pipe.encode_prompt(toy_prompts(), None, max_sequence_length=16)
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
        name = "UNet" if isinstance(self.model, Unet) else "Toy"
        if self.guidance != 1:
            name += f" at guidance {self.guidance:g}"
        return f"{name}, {self.sampler}"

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


@torch.no_grad()
def step_cache(
    model: Literal["toy", "unet"] = "toy",
    sampler: list[str] | None = None,
    guidance: float = 1,
    count: list[int] | None = None,
    samples: int = 16,
    search: bool = False,
) -> Table:
    """Without --sampler, all five; without --count, 5 to 14 computed steps. --search adds `dqc tune`'s schedule."""
    if unknown := set(sampler or ()) - SAMPLERS.keys():
        raise typer.BadParameter(f"{', '.join(unknown)} is none of {', '.join(SAMPLERS)}.")
    if model == "unet" and guidance != 1:
        raise typer.BadParameter("The UNet takes no prompt, and so no guidance.")
    denoiser = Toy() if model == "toy" else Unet()
    seeds, rows = range(FIRST_UNSEEN, FIRST_UNSEEN + samples), {}
    for name, steps in itertools.product(sampler or SAMPLERS, count or range(5, 15)):
        case = Case(denoiser, name, guidance)
        scores = {"`step_cache`": case.scores(seeds, setting=steps / STEPS), "Just fewer": case.scores(seeds, steps)}
        if search:
            scores["Searched"] = case.scores(seeds, setting=case.searched(steps, samples))
        rows[f"{case}: {steps}"] = {
            column: f"{values.mean():.1f}±{values.std() / samples**0.5:.1f}" for column, values in scores.items()
        }
    method = (
        f"Mean PSNR, and its standard error. The {'toy' if model == 'toy' else 'UNet'} has {samples} unseen samples."
    )
    return Table(method=method, subject="Steps computed", rows=rows)


if __name__ == "__main__":
    run(step_cache)
