"""Small models of the families that ComfyUI knows, and one sampling for its KSampler and for diffusers' model."""

from importlib import import_module

import diffusers
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import dqc
from dqc.checkpoint.foreign.comfy_models import comfy_tensors, extra_tensors
from tests.support import comfyui
from tests.support.newer_families import shaken

SEED, GUIDANCE = 3, 2.0


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def patches(latent):
    return F.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2)


def from_patches(tokens, side):
    return F.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (side // 2, side // 2)), 2)


class Flux:
    text_width = 64
    pooled = noise(1, 768)

    def build(self):
        depths = {"num_layers": 1, "num_single_layers": 1}
        return shaken(diffusers.FluxTransformer2DModel(**depths, num_attention_heads=1, joint_attention_dim=64))

    def shape(self, side):
        return 1, 16, side, side

    def velocity(self, model, latent, sigma, text):
        side = latent.shape[-1]
        places = F.pad(torch.cartesian_prod(*[torch.arange(side // 2.0)] * 2), (1, 0))
        tokens = model(patches(latent), text, self.pooled, sigma, places, torch.zeros(text.shape[1], 3)).sample
        return from_patches(tokens, side)


class Wan:
    text_width = 4096

    def build(self):
        return shaken(diffusers.WanTransformer3DModel(num_attention_heads=1, num_layers=2, ffn_dim=256))

    def shape(self, side):
        return 1, 16, 2, side, side

    def velocity(self, model, latent, sigma, text):
        return model(latent, 1000 * sigma, text).sample


class QwenImage:
    text_width = 3584

    def build(self):
        """Its time embedder reads only the slow waves, so that so narrow a model is worth folding."""
        model = shaken(diffusers.QwenImageTransformer2DModel(num_layers=2, num_attention_heads=2))
        model.time_text_embed.timestep_embedder.linear_1.weight.data.view(-1, 2, 128)[..., :64] = 0
        return model

    def shape(self, side):
        return 1, 16, 1, side, side

    def velocity(self, model, latent, sigma, text):
        side = latent.shape[-1]
        tokens = model(patches(latent[:, :, 0]), text, None, sigma, [[(1, side // 2, side // 2)]]).sample
        return from_patches(tokens, side)[:, :, None]


FAMILIES = {"flux": Flux(), "wan": Wan(), "qwen": QwenImage()}


def write_original(model, file):
    """The single file that the model's authors would publish."""
    state, named = model.state_dict(), comfy_tensors(model).items()
    tensors = {name: torch.cat([state[p.name][p.start : p.stop] for p in parts]) for name, parts in named}
    save_file(tensors | extra_tensors(model), file)
    return file


def write_families(folder):
    """Each as a folder and as a file."""
    for name, family in FAMILIES.items():
        torch.manual_seed(0)
        model = family.build()
        model.save_pretrained(folder / name)
        write_original(model, folder / f"{name}.safetensors")


def node(name):
    comfyui.start()
    return getattr(import_module("dqc.integrations.comfyui.nodes" if name.startswith("Dqc") else "nodes"), name)


@torch.inference_mode()
def load(name, method="none", recipe="", config=""):
    return node("DqcLoader").execute(name, method, recipe, config)[0]


@torch.inference_mode()
def load_stock(name):
    return node("UNETLoader")().load_unet(name, "default")[0]


@torch.inference_mode()
def speed_up(model, recipe):
    return node("DqcSpeedups").execute(model, recipe)[0]


@torch.inference_mode()
def add_lora(model, name, strength=1.0):
    return node("LoraLoaderModelOnly")().load_lora_model_only(model, name, strength)[0]


def prompts(family):
    return noise(1, 7, family.text_width), noise(1, 5, family.text_width)


@torch.inference_mode()
def sample(patcher, family, steps=4, sampler="euler", side=8, guidance=GUIDANCE):
    """Under KSampler. The result is in the model's own units."""
    positive, negative = ([[text, {"pooled_output": Flux.pooled}]] for text in prompts(family))
    empty = {"samples": torch.zeros(family.shape(side))}
    result = node("KSampler")().sample(patcher, SEED, steps, guidance, sampler, "simple", positive, negative, empty)
    return patcher.model.process_latent_in(result[0]["samples"])


def sample_with_diffusers(model, patcher, family, steps=4, side=8, guidance=GUIDANCE):
    """Euler's steps, with the noise and the sigmas that KSampler takes for `patcher`."""
    sigmas = comfyui.start().samplers.calculate_sigmas(patcher.get_model_object("model_sampling"), "simple", steps)
    latent = sigmas[0] * torch.randn(family.shape(side), generator=torch.Generator().manual_seed(SEED))
    texts = prompts(family)[: 1 if guidance == 1 else 2]
    for index in range(steps):
        with dqc.denoising_step(index, steps, sigmas=sigmas):
            outputs = [family.velocity(model, latent, sigmas[index, None], text) for text in texts]
        latent = latent + (sigmas[index + 1] - sigmas[index]) * outputs[-1].lerp(outputs[0], guidance)
    return latent
