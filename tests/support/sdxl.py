"""A small SDXL pipeline with random weights. It takes embeddings and returns latents, so it has only a UNet."""

import diffusers
import torch

from tests.support.families import FAMILIES


def sdxl(scheduler="EulerDiscreteScheduler", unet=None, pipeline="StableDiffusionXLPipeline"):
    absent = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    options = {"timestep_spacing": "trailing"} | ({"skip_prk_steps": True} if scheduler == "PNDMScheduler" else {})
    unet = unet or FAMILIES["SDXL"].build()
    pipe = getattr(diffusers, pipeline)(
        vae=vae, unet=unet, scheduler=getattr(diffusers, scheduler)(**options), **absent
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run_sdxl(pipe, steps, **arguments):
    generator = torch.Generator().manual_seed(0)
    shapes = {"prompt_embeds": (1, 5, 32), "pooled_prompt_embeds": (1, 8)}
    embeds = {
        sign + name: torch.randn(shapes[name], generator=generator) for name in shapes for sign in ("", "negative_")
    }
    size = {} if "image" in arguments else {"height": 8, "width": 8}
    return pipe(num_inference_steps=steps, generator=generator, output_type="latent", **embeds | size | arguments)[0]
