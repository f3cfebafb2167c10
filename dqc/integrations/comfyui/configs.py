"""A denoiser's config, from the shapes of its original checkpoint.

ComfyUI's users have single files and no configs, and the hub gives some of those only after a login.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

Shapes = Mapping[str, Sequence[int]]
Config = dict[str, Any]
# Of FLUX, Qwen-Image and Wan.
HEAD_WIDTH = 128


def config_from_shapes(shapes: Shapes) -> Config | None:
    """None for a family that is not known here. The names may have a prefix."""
    for marks, read in _FAMILIES.items():
        for prefix in (name.removesuffix(marks[0]) for name in shapes if name.endswith(marks[0])):
            bare = {name.removeprefix(prefix): shape for name, shape in shapes.items()}
            if all(mark in bare for mark in marks):
                with suppress(LookupError, ValueError):  # A relative that lacks a layer, or has it in another shape.
                    return read(bare)
    return None


def _depth(shapes: Shapes, blocks: str) -> int:
    return len({match[1] for name in shapes if (match := re.match(rf"{blocks}\.(\d+)\.", name))})


def _flux_sizes(shapes: Shapes) -> Config:
    width, in_channels = shapes["img_in.weight"]
    return {
        "in_channels": in_channels,
        "out_channels": shapes["final_layer.linear.weight"][0],
        "num_layers": _depth(shapes, "double_blocks"),
        "num_single_layers": _depth(shapes, "single_blocks"),
        "num_attention_heads": width // HEAD_WIDTH,
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "guidance_embeds": "guidance_in.in_layer.weight" in shapes,
    }


def _flux(shapes: Shapes) -> Config:
    pooled = shapes["vector_in.in_layer.weight"][1]
    return {"_class_name": "FluxTransformer2DModel", "pooled_projection_dim": pooled} | _flux_sizes(shapes)


def _flux2(shapes: Shapes) -> Config:
    return {"_class_name": "Flux2Transformer2DModel"} | _flux_sizes(shapes)


def _qwen_image(shapes: Shapes) -> Config:
    width, in_channels = shapes["img_in.weight"]
    return {
        "_class_name": "QwenImageTransformer2DModel",
        "in_channels": in_channels,
        "num_layers": _depth(shapes, "transformer_blocks"),
        "num_attention_heads": width // HEAD_WIDTH,
        "joint_attention_dim": shapes["txt_norm.weight"][0],
        "use_additional_t_cond": "time_text_embed.addition_t_embedding.weight" in shapes,
    }


def _wan(shapes: Shapes) -> Config:
    width, in_channels, *patch = shapes["patch_embedding.weight"]
    config = {
        "_class_name": "WanTransformer3DModel",
        "in_channels": in_channels,
        "out_channels": shapes["head.head.bias"][0] // (patch[0] * patch[1] * patch[2]),
        "num_layers": _depth(shapes, "blocks"),
        "num_attention_heads": width // HEAD_WIDTH,
        "text_dim": shapes["text_embedding.0.weight"][1],
        "ffn_dim": shapes["blocks.0.ffn.0.bias"][0],
    }
    if image_norm := shapes.get("img_emb.proj.0.weight"):
        config |= {"image_dim": image_norm[0], "added_kv_proj_dim": width}
    if image_positions := shapes.get("img_emb.emb_pos"):
        config["pos_embed_seq_len"] = image_positions[1]
    if control := shapes.get("vace_patch_embedding.weight"):
        depth = _depth(shapes, "blocks")
        layers = list(range(0, depth, max(depth // max(_depth(shapes, "vace_blocks"), 1), 1)))
        config |= {"_class_name": "WanVACETransformer3DModel", "vace_in_channels": control[1], "vace_layers": layers}
    return config


def _minimax_h3(shapes: Shapes) -> Config:
    (head_width,), (hidden_size, text_dim) = shapes["blocks.0.attn.q_norm.weight"], shapes["condition_proj.weight"]
    config = {
        "_class_name": "MiniMaxH3Transformer3DModel",
        "num_attention_heads": shapes["blocks.0.attn.qkv_proj.weight"][0] // (3 * head_width),
        "attention_head_dim": head_width,
        "hidden_size": hidden_size,
        "num_layers": _depth(shapes, "blocks"),
        "num_refiner_layers": _depth(shapes, "token_refiner.blocks"),
        "ffn_dim": shapes["blocks.0.mlp.fc2.weight"][1],
        "text_dim": text_dim,
        "rope_freq_dim": shapes["rope.inv_freq"][0],
    }
    if first := shapes.get("time_embedder.proj_in.weight"):  # A pruned file's table gives these as it is read.
        width = shapes["time_embedder.proj_out.weight"][0]
        config |= {"time_embed_hidden_dim": first[0], "freq_dim": first[1], "time_embed_dim": width}
    return config


# By tensors that mark a family.
_FAMILIES: dict[tuple[str, ...], Callable[[Shapes], Config]] = {
    ("double_blocks.0.img_mod.lin.weight", "vector_in.in_layer.weight"): _flux,
    ("double_stream_modulation_img.lin.weight",): _flux2,
    ("transformer_blocks.0.img_mod.1.weight", "transformer_blocks.0.attn.to_q.weight"): _qwen_image,
    ("head.modulation",): _wan,
    ("video_patch_proj.weight", "audio_patch_proj.weight"): _minimax_h3,
}
