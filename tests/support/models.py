"""Real diffusers classes at small sizes."""

import functools
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import diffusers
import torch
from diffusers.models.autoencoders import vae
from torch import nn

import dqc
from dqc.generation.bf16 import fast_bf16
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS

RECIPES = {
    "fp8": "fp8",
    "fp8-tensor": {"method": "fp8", "granularity": "tensor"},
    "fp8-block": {"method": "fp8", "granularity": "block"},
    "int8": "int8",
    "int8-weight-only": {"method": "int8", "activations": "none"},
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "mxfp4-dual-rotated": {"method": "mxfp4", "dual_scale": True, "rotation": True},
    "mxfp4-floor-mxfp8": {"method": "mxfp4", "activations": "mxfp8", "scale_rounding": "floor"},
}
SPECS = {name: dqc.Recipe.of(recipe).spec for name, recipe in RECIPES.items()}
EVERY_TECHNIQUE = {"rotation": True, "smoothing": True, "low_rank": 8, "gptq": True}
CALIBRATION = {"prompts": list(TOY_PROMPTS[:4]), "steps": 3, "arguments": TOY_ARGUMENTS}
QUICK = {"steps": 2, "arguments": TOY_ARGUMENTS}


_is_painting = ContextVar("is_painting", default=False)


def _with_fast_bf16(forward):
    @functools.wraps(forward)
    def widened(module, sample, *others):
        with fast_bf16(sample.device, sample.dtype) if _is_painting.get() else nullcontext():
            return forward(module, sample, *others)

    return widened


for _half in (vae.Encoder, vae.Decoder):
    _half.forward = _with_fast_bf16(_half.forward)


@contextmanager
def quick_vae():
    """On a CPU without BF16 instructions, the VAE would take nine tenths of the time of each toy picture."""
    token = _is_painting.set(True)
    try:
        yield
    finally:
        _is_painting.reset(token)


def flux(dual=2, single=2):
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=dual,
        num_single_layers=single,
        attention_head_dim=24,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 10, 10),
    ).eval()


def run_flux(model, image=20, text=7, batch=1):
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    return model(
        hidden_states=normal(batch, image, 16),
        encoder_hidden_states=normal(batch, text, 32),
        pooled_projections=normal(batch, 16),
        timestep=torch.full((batch,), 0.5),
        img_ids=torch.arange(image * 3.0).reshape(image, 3),
        txt_ids=torch.zeros(text, 3),
        return_dict=False,
    )[0]


def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).eval()


def structured_inputs(columns, count=8, rows=128):
    """Calls whose inputs have outlier channels and strong correlations, as trained models' do."""
    generator = torch.Generator().manual_seed(2)
    mixing = torch.randn(columns // 4, columns, generator=generator) * torch.randn(columns, generator=generator).exp()
    return [{"input": torch.randn(rows, columns // 4, generator=generator) @ mixing / 8} for _ in range(count)]


def toy(recipe=None, **options):
    pipe = dqc.load(TOY_FLUX, recipe, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@quick_vae()
def paint(pipe, prompt="a red striped circle at the top left on sand", steps=2, **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt, num_inference_steps=steps, generator=generator, output_type="pt", **TOY_ARGUMENTS | arguments)[
        0
    ]


def compile_single_blocks(pipe, **options):
    """Through Dynamo alone. Tracing the toy's other kind of block too would take three times as long."""
    return dqc.compile_blocks(pipe.transformer.single_transformer_blocks, backend="eager", **options)


def quantized(layer, recipe, **options):
    holder = nn.Sequential(layer)
    dqc.quantize(holder, recipe, **options)
    return holder[0]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
