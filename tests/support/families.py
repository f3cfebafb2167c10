"""Each family's real denoiser class: small, with inputs to match, and at its published size."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers
import torch


@dataclass(frozen=True)
class Family:
    class_name: str
    small: dict
    inputs: Callable[[], dict]
    # The published config, where it departs from the class's defaults, and its billions of parameters.
    real: dict = field(default_factory=dict)
    billions: float = 0
    # 8-bit bytes over BF16 bytes.
    share: float = 0.53

    @property
    def model_class(self):
        return getattr(diffusers, self.class_name)

    def build(self):
        torch.manual_seed(0)
        model = self.model_class(**self.small).eval()
        for name, parameter in model.named_parameters():
            if "pad_token" in name:  # Z-Image leaves these uninitialized.
                parameter.data.normal_()
        return model

    def run(self, model):
        torch.manual_seed(1)
        output = model(**self.inputs(), return_dict=False)[0]
        return output[0] if isinstance(output, list) else output


r = torch.randn


def usual(shape, **more):
    return lambda: (
        {"hidden_states": r(shape), "encoder_hidden_states": r(1, 5, 32), "timestep": torch.tensor([0.5])}
        | {name: value() if callable(value) else value for name, value in more.items()}
    )


def unet_inputs(**more):
    return lambda: (
        {"sample": r(1, 4, 8, 8), "timestep": 5, "encoder_hidden_states": r(1, 5, 32)}
        | {name: value() for name, value in more.items()}
    )


HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
DUAL = {**HEADS, "num_layers": 2, "num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 32}
WAN = {**HEADS, "num_layers": 2, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
UNET = {
    "block_out_channels": (32, 32),
    "layers_per_block": 1,
    "cross_attention_dim": 32,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}
XL = {"addition_embed_type": "text_time", "use_linear_projection": True}
FAMILIES = {
    "FLUX.1": Family(
        "FluxTransformer2DModel",
        {**DUAL, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)},
        usual((1, 12, 16), pooled_projections=lambda: r(1, 8), img_ids=lambda: r(12, 3), txt_ids=lambda: r(5, 3)),
        billions=11.9,
    ),
    "FLUX.2": Family(
        "Flux2Transformer2DModel",
        {**DUAL, "axes_dims_rope": (4, 4, 4, 4)},
        usual((1, 12, 16), img_ids=lambda: r(12, 4), txt_ids=lambda: r(5, 4), guidance=torch.ones(1)),
        billions=32.2,
    ),
    "Qwen-Image": Family(
        "QwenImageTransformer2DModel",
        {**HEADS, "num_layers": 2, "in_channels": 16, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)},
        usual((1, 12, 16), img_shapes=[[(1, 3, 4)]]),
        billions=20.4,
    ),
    "Z-Image": Family(
        "ZImageTransformer2DModel",
        {"dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32}
        | {"axes_dims": [8, 4, 4], "axes_lens": [256, 32, 32]},
        lambda: {"x": [r(16, 1, 8, 8)], "t": torch.tensor([0.5]), "cap_feats": [r(5, 32)]},
        billions=6.2,
    ),
    "Wan 2.1": Family("WanTransformer3DModel", WAN, usual((1, 16, 2, 4, 6)), billions=14.3),
    "Wan 2.2 TI2V": Family(
        "WanTransformer3DModel",
        WAN,
        usual((1, 16, 2, 4, 6), timestep=torch.arange(12.0)[None]),
        {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
        billions=5.0,
    ),
    "LTX-Video": Family(
        "LTXVideoTransformer3DModel",
        {
            **HEADS,
            "num_layers": 2,
            "in_channels": 8,
            "out_channels": 8,
            "cross_attention_dim": 32,
            "caption_channels": 32,
        },
        usual((1, 12, 8), encoder_attention_mask=torch.ones(1, 5), num_frames=2, height=2, width=3),
        billions=1.9,
    ),
    "HunyuanVideo": Family(
        "HunyuanVideoTransformer3DModel",
        {**HEADS, "num_layers": 2, "num_single_layers": 2, "num_refiner_layers": 1, "text_embed_dim": 32}
        | {"pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)},
        usual(
            (1, 16, 2, 4, 6),
            encoder_attention_mask=torch.ones(1, 5),
            pooled_projections=lambda: r(1, 8),
            guidance=torch.ones(1),
        ),
        billions=12.8,
    ),
    "SD3": Family(
        "SD3Transformer2DModel",
        {**HEADS, "num_layers": 3, "sample_size": 8, "joint_attention_dim": 32, "caption_projection_dim": 32}
        | {"pooled_projection_dim": 8},
        usual((1, 16, 8, 8), pooled_projections=lambda: r(1, 8)),
        {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192},
        billions=2.0,
    ),
    "PixArt": Family(
        "PixArtTransformer2DModel",
        {**HEADS, "num_layers": 2, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32},
        usual((1, 4, 8, 8), added_cond_kwargs={"resolution": None, "aspect_ratio": None}),
        {"caption_channels": 4096, "use_additional_conditions": False},
        billions=0.6,
    ),
    "Sana": Family(
        "SanaTransformer2DModel",
        {**HEADS, "num_layers": 2, "in_channels": 4, "out_channels": 4, "num_cross_attention_heads": 2}
        | {"cross_attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 32},
        usual((1, 4, 4, 4)),
        billions=1.6,
    ),
    "SDXL": Family(
        "UNet2DConditionModel",
        {**UNET, **XL, "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32},
        unet_inputs(added_cond_kwargs=lambda: {"text_embeds": r(1, 8), "time_ids": r(1, 6)}),
        {**XL, "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816}
        | {"block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048}
        | {
            "down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            "transformer_layers_per_block": (1, 2, 10),
        }
        | {"up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D")},
        billions=2.6,
        share=0.58,
    ),
    # Its declared blocks are the transformers; most of its weights are in the resnets around them.
    "SD 1.5": Family("UNet2DConditionModel", UNET, unet_inputs(), {"cross_attention_dim": 768}, 0.86, share=0.86),
}


WAN_NAMES = {
    r"condition_embedder\.time_embedder\.linear_1": "time_embedding.0",
    r"condition_embedder\.time_embedder\.linear_2": "time_embedding.2",
    r"condition_embedder\.text_embedder\.linear_1": "text_embedding.0",
    r"condition_embedder\.text_embedder\.linear_2": "text_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"attn1\.": "self_attn.",
    r"attn2\.": "cross_attn.",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"norm2": "norm3",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
}


def wan_as_its_maker_names_it(model):
    stored = {}
    for name, tensor in model.state_dict().items():
        for ours, theirs in WAN_NAMES.items():
            name = re.sub(ours, theirs, name)
        stored[name] = tensor
    return stored
