"""Small models of the families whose modulation folds."""

import diffusers
import torch

from tests.support.families import FAMILIES, Family, r
from tests.support.whole_pipelines import h3_denoiser

WIDE_HEADS = {"num_attention_heads": 8, "attention_head_dim": 16, "num_layers": 2}


def h3_inputs():
    """Two times in one call, and each token has one of them."""
    return {
        "hidden_states": r(1, 6, 8),
        "audio_hidden_states": r(1, 2, 2),
        "encoder_hidden_states": r(1, 3, 8),
        "timestep": torch.tensor([0.37, 1]),
        "timestep_indices": torch.arange(11) % 2,
        "token_tags": torch.tensor([1] * 3 + [0] * 6 + [2] * 2),
        "position_ids": r(11, 3),
        "text_indices": torch.arange(3),
        "video_indices": torch.arange(3, 9),
        "audio_indices": torch.arange(9, 11),
    }


def hunyuan_inputs():
    return {
        "hidden_states": r(1, 4, 1, 3, 4),
        "timestep": torch.tensor([371.5]),
        "encoder_hidden_states": r(1, 3, 8),
        "encoder_attention_mask": torch.ones(1, 3),
        "encoder_hidden_states_2": r(1, 2, 8),
        "encoder_attention_mask_2": torch.ones(1, 2),
        "image_embeds": r(1, 2, 8),
    }


QWEN = FAMILIES["Qwen-Image"]
FOLDING = {
    "MiniMax-H3": Family(
        "MiniMaxH3Transformer3DModel",
        {key: value for key, value in h3_denoiser().config.items() if key[0] != "_"}
        | {"freq_dim": 32, "time_embed_hidden_dim": 64, "time_embed_dim": 128},
        h3_inputs,
    ),
    "Qwen-Image": Family(QWEN.class_name, QWEN.small | WIDE_HEADS, QWEN.inputs),
    "HunyuanVideo 1.5": Family(
        "HunyuanVideo15Transformer3DModel",
        WIDE_HEADS
        | {"in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6), "mlp_ratio": 1}
        | {"text_embed_dim": 8, "text_embed_2_dim": 8, "image_embed_dim": 8},
        hunyuan_inputs,
    ),
}


def foldable(name):
    return with_slow_waves(FOLDING[name].build())


def foldable_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    unet = diffusers.UNet2DModel(sample_size=16, block_out_channels=[32], layers_per_block=1, **blocks).eval()
    unet.time_embedding.linear_1.weight.data *= torch.arange(32) % 16 >= 10
    return unet


def with_slow_waves(model):
    """A random embedder for 1,000 timesteps needs a rank above these widths. A trained one fades the fast waves out."""
    for module in model.modules():
        if isinstance(module, diffusers.models.embeddings.TimestepEmbedding) and module.linear_1.in_features == 256:
            module.linear_1.weight.data *= (torch.arange(256) % 128 >= 56) * 2
    return model


def run(name, model, **changes):
    torch.manual_seed(1)
    inputs = FOLDING[name].inputs() | changes
    narrowed = {key: value.to(model.dtype) for key, value in inputs.items() if "hidden" in key or key == "image_embeds"}
    if name == "HunyuanVideo 1.5":
        narrowed["timestep"] = inputs["timestep"].to(model.dtype)
    with torch.no_grad():
        return model(**inputs | narrowed, return_dict=False)[0]


def folded_rows(plan):
    return [row for row in plan if row.method == "folded"]
