"""Train the toy FLUX that `dqc demo` and the tests use: `python -m training.train OUT`.

It takes about 45 minutes on two CPU cores: first the VAE, then the transformer and both text encoders together.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, FluxPipeline
from torch import Tensor, nn
from torch.nn import functional as F

from training.muon import Optimizer
from training.scenes import Scene
from training.toy_pipeline import PROMPT_TOKENS, build_pipeline

SIZE = 64
BATCH = 32


def draw(scenes: list[Scene], rng: np.random.Generator, size: int) -> Tensor:
    pictures = np.stack([scene.draw(rng, size) for scene in scenes])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2) * 2 - 1


def train_vae(vae: AutoencoderKL, rng: np.random.Generator, steps: int) -> None:
    optimizer = Optimizer(vae.to(memory_format=torch.channels_last), steps, learning_rate=4e-3)
    for step in range(steps):
        # Small pictures teach edges and colour cheaply; the last steps fit the norms to the real size.
        size, count = (SIZE // 2, 8) if step < 0.8 * steps else (SIZE, 4)
        pictures = draw([Scene.random(rng) for _ in range(count)], rng, size)
        posterior = vae.encode(pictures).latent_dist
        error = vae.decode(posterior.sample()).sample - pictures
        loss = error.abs().mean() + 4 * error.square().mean() + 2e-3 * posterior.kl().mean() / posterior.mean[0].numel()
        loss.backward()
        optimizer.step()
        log("vae", step, loss)
    vae.to(memory_format=torch.contiguous_format)


@torch.no_grad()
def encode_scenes(vae: AutoencoderKL, rng: np.random.Generator, count: int) -> tuple[list[str], Tensor]:
    """Return captions and packed, normalized latents, and record the normalization in the VAE's config."""
    scenes = [Scene.random(rng) for _ in range(count)]
    batches = (draw(scenes[start : start + 8], rng, SIZE) for start in range(0, count, 8))
    latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in batches]).contiguous()
    shift, scale = latents.mean().item(), 1 / latents.std().item()
    vae.register_to_config(shift_factor=shift, scaling_factor=scale)
    return [scene.caption for scene in scenes], FluxPipeline._pack_latents((latents - shift) * scale, *latents.shape)


def flow_loss(pipe: FluxPipeline, captions: list[str], latents: Tensor, prompt_tokens: int) -> Tensor:
    pooled, text = pipe._get_clip_prompt_embeds(captions), pipe._get_t5_prompt_embeds(captions, 1, prompt_tokens)
    # Layout is decided at high noise, so most samples go there.
    sigma = torch.sigmoid(1.3 * torch.randn(len(latents)) + 0.8)
    noise = torch.randn_like(latents)
    side = round(latents.shape[1] ** 0.5)
    velocity = pipe.transformer(
        hidden_states=latents.lerp(noise, sigma[:, None, None]),
        timestep=sigma,
        pooled_projections=pooled,
        encoder_hidden_states=text,
        txt_ids=torch.zeros(prompt_tokens, 3),
        img_ids=pipe._prepare_latent_image_ids(1, side, side, "cpu", torch.float32),
    ).sample
    return F.mse_loss(velocity, noise - latents)


def train_denoiser(pipe: FluxPipeline, captions: list[str], latents: Tensor, steps: int) -> None:
    for name, parameter in pipe.transformer.named_parameters():
        if "norm" in name and ".linear." in name:
            nn.init.zeros_(parameter)  # Each block starts as the identity.
    trained = nn.ModuleList([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2])
    optimizer = Optimizer(trained, steps, learning_rate=3e-3)

    def loss_of(count: int, prompt_tokens: int) -> Tensor:
        picked = torch.randint(len(captions), (count,))
        return flow_loss(pipe, [captions[index] for index in picked], latents[picked], prompt_tokens)

    for step in range(steps):
        loss = loss_of(BATCH, PROMPT_TOKENS)
        loss.backward()
        if step % 4 == 0:  # FluxPipeline pads prompts to 512 tokens unless told otherwise.
            (0.1 * loss_of(1, (64, 128, 256, 512)[step // 4 % 4])).backward()
        optimizer.step()
        log("denoiser", step, loss)


def log(stage: str, step: int, loss: Tensor) -> None:
    if step % 100 == 0:
        print(f"{time.strftime('%H:%M:%S')} {stage} step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vae-steps", type=int, default=4000)
    parser.add_argument("--denoiser-steps", type=int, default=4500)
    parser.add_argument("--scenes", type=int, default=12_000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    rng = np.random.default_rng(0)
    pipe = build_pipeline()
    train_vae(pipe.vae, rng, arguments.vae_steps)
    train_denoiser(pipe, *encode_scenes(pipe.vae, rng, arguments.scenes), arguments.denoiser_steps)
    pipe.to(torch.bfloat16).save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
