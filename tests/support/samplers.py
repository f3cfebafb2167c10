"""Schedulers in a short loop of their own, and a denoiser that is exact for a mixture of Gaussians."""

import diffusers
import torch
from torch import nn

import dqc

FLOW = {"use_flow_sigmas": True, "flow_shift": 2.0, "prediction_type": "flow_prediction"}
SCHEDULERS = {
    "Euler, flow": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
    "UniPC, flow": lambda: diffusers.UniPCMultistepScheduler(**FLOW),
    "DPM++ 2M, flow": lambda: diffusers.DPMSolverMultistepScheduler(**FLOW),
    "Euler": diffusers.EulerDiscreteScheduler,
    "DDIM": lambda: diffusers.DDIMScheduler(clip_sample=False),
    "UniPC": diffusers.UniPCMultistepScheduler,
    "DPM++ 2M": diffusers.DPMSolverMultistepScheduler,
    "LMS": diffusers.LMSDiscreteScheduler,
}


class Denoiser(nn.Module):
    """Returns the velocity or the noise that `x0_of(latent, sigma)` implies, where latent = x0 + sigma * noise."""

    def __init__(self, x0_of):
        super().__init__()
        self.x0_of, self.calls = x0_of, 0

    def forward(self, sample, timestep, scheduler):
        self.calls += 1
        if scheduler.config.get("prediction_type") != "epsilon":
            share = min(float(timestep) / 1000, 0.9999)
            return (sample - self.x0_of(sample / (1 - share), share / (1 - share))) / share
        place = (scheduler.timesteps == timestep).nonzero()[0, 0]
        has_sigmas = hasattr(scheduler, "sigmas")
        sigma = scheduler.sigmas[place] if has_sigmas else (1 / scheduler.alphas_cumprod[timestep] - 1) ** 0.5
        latent = sample * (1 + sigma**2) ** 0.5
        return (latent - self.x0_of(latent, sigma)) / sigma


def gaussian_x0(latent, sigma):
    """For data whose variance falls from value to value, as a picture's does with frequency."""
    variance = torch.logspace(0.5, -2, latent.shape[-1])
    return latent * variance / (variance + sigma**2)


def sample(model, name, steps):
    scheduler = SCHEDULERS[name]()
    scheduler.set_timesteps(steps)
    latent = torch.randn(1, 1, 1, 64, generator=torch.Generator().manual_seed(0))
    latent = latent * getattr(scheduler, "init_noise_sigma", 1)
    for index, timestep in enumerate(scheduler.timesteps):
        scaled = scheduler.scale_model_input(latent, timestep) if hasattr(scheduler, "scale_model_input") else latent
        with dqc.denoising_step(index, steps, scheduler=scheduler):
            output = model(scaled, timestep, scheduler)
        latent = scheduler.step(output, timestep, latent)[0]
    return latent
