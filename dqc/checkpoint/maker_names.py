"""What a model's maker calls each tensor, and which of diffusers' tensors it fuses.

Single files, ComfyUI and most LoRA trainers use these names. diffusers' converters go the other way only, and need a
whole checkpoint of the published size; the tests hold these tables to them.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn


class Rows(NamedTuple):
    """Rows `start` to `stop` of the tensor that diffusers calls `name`."""

    name: str
    start: int
    stop: int


# Each table rewrites a diffusers name, one pattern after another. Tensors that end up with one name are fused.
_FLUX_SHARED = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_\w+_embed\.timestep_embedder": "time_in",
    r"^time_\w+_embed\.guidance_embedder": "guidance_in",
    r"^time_text_embed\.text_embedder": "vector_in",
    r"linear_1\b": "in_layer",
    r"linear_2\b": "out_layer",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    r"^(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp|attn\.to_qkv_mlp_proj)\b": r"\1.linear1",
    r"^(single_blocks\.\d+)\.(proj_out|attn\.to_out)": r"\1.linear2",
    r"^(single_blocks\.\d+)\.attn\.norm_": r"\1.norm.",
    r"\.attn\.to_[qkv]\b": ".img_attn.qkv",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm.",
    r"\.attn\.norm_": ".img_attn.norm.",
    r"\.norm\.q\.weight": ".norm.query_norm.scale",
    r"\.norm\.k\.weight": ".norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
}
_FLUX = _FLUX_SHARED | {
    r"\.net\.(\d)(\.proj)?": r".\1",
    r"\.norm1\.linear": ".img_mod.lin",
    r"\.norm1_context\.linear": ".txt_mod.lin",
    r"\.norm\.linear": ".modulation.lin",
    r"(\.norms\.\d+)\.weight": r"\1.scale",  # Chroma's.
}
_FLUX2 = _FLUX_SHARED | {r"\.linear_in": ".0", r"\.linear_out": ".2", r"(_stream_modulation\w*)\.linear": r"\1.lin"}
_Z_IMAGE = {
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
    r"\.to_[qkv]\b": ".qkv",
    r"\.to_out\.0": ".out",
    r"\.norm_([qk])\b": r".\1_norm",
}
_WAN = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"_attn\.to_out\.0": "_attn.o",
    r"_attn\.to_([qkv])\b": r"_attn.\1",
    r"\.add_([kv])_proj": r".\1_img",
    r"\.norm_added_k": ".norm_k_img",
    r"\.ffn\.net\.(\d)(\.proj)?": r".ffn.\1",
    r"(blocks\.\d+)\.norm2": r"\1.norm3",
    r"^(vace_blocks\.\d+)\.proj_in": r"\1.before_proj",
    r"^(vace_blocks\.\d+)\.proj_out": r"\1.after_proj",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
}
_SD3 = {
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^pos_embed\.pos_embed": "pos_embed",
    r"^time_text_embed\.timestep_embedder": "t_embedder",
    r"^time_text_embed\.text_embedder": "y_embedder",
    r"linear_1\b": "mlp.0",
    r"linear_2\b": "mlp.2",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks(\.\d+)\.(?=\w+_context|attn\.(add_|to_add_|norm_added_))": r"joint_blocks\1.context_block.",
    r"^transformer_blocks(\.\d+)\.": r"joint_blocks\1.x_block.",
    r"\.(to_[qkv]|add_[qkv]_proj)\b": ".qkv",
    r"\.(to_out\.0|to_add_out)": ".proj",
    r"\.norm_(added_)?([qk])\b": r".ln_\2",
    r"\.ff(_context)?\.net\.0\.proj": ".mlp.fc1",
    r"\.ff(_context)?\.net\.2": ".mlp.fc2",
    r"\.norm1(_context)?\.linear": ".adaLN_modulation.1",
}
_HUNYUAN_VIDEO = {
    r"^x_embedder": "img_in",
    r"^time_text_embed\.timestep_embedder": "time_in",
    r"^time_text_embed\.guidance_embedder": "guidance_in",
    r"^time_text_embed\.text_embedder\.linear_1": "vector_in.in_layer",
    r"^time_text_embed\.text_embedder\.linear_2": "vector_in.out_layer",
    r"^context_embedder\.proj_in": "txt_in.input_embedder",
    r"^context_embedder\.time_text_embed\.timestep_embedder": "txt_in.t_embedder",
    r"^context_embedder\.time_text_embed\.text_embedder": "txt_in.c_embedder",
    r"^context_embedder\.token_refiner\.refiner_blocks": "txt_in.individual_token_refiner.blocks",
    r"(time_in|guidance_in|t_embedder)\.linear_1": r"\1.mlp.0",
    r"(time_in|guidance_in|t_embedder)\.linear_2": r"\1.mlp.2",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    r"^(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp)\b": r"\1.linear1",
    r"^(single_blocks\.\d+)\.proj_out": r"\1.linear2",
    r"^(single_blocks\.\d+)\.attn\.norm_([qk])": r"\1.\2_norm",
    r"\.norm\.linear": ".modulation.linear",
    r"\.norm_out\.linear": ".adaLN_modulation.1",
    r"\.norm1\.linear": ".img_mod.linear",
    r"\.norm1_context\.linear": ".txt_mod.linear",
    r"(refiner\.blocks\.\d+)\.attn\.": r"\1.self_attn.",
    r"(refiner\.blocks\.\d+)\.ff\.": r"\1.mlp.",
    r"\.attn\.(?=add_|to_add_|norm_added_)": ".txt_attn.",
    r"\.attn\.": ".img_attn.",
    r"_attn\.(to_[qkv]|add_[qkv]_proj)\b": "_attn_qkv",
    r"_attn\.(to_out\.0|to_add_out)": "_attn_proj",
    r"_attn\.norm_(added_)?([qk])": r"_attn_\2_norm",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"\.net\.0\.proj": ".fc1",
    r"\.net\.2": ".fc2",
}
_UNET = {
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"^time_embedding": "time_embed",
    r"^(add|class)_embedding": "label_emb.0",
    r"linear_1\b": "0",
    r"linear_2\b": "2",
    r"(resnets\.\d+)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d+)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d+)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d+)\.conv2": r"\1.out_layers.3",
    r"\.time_emb_proj": ".emb_layers.1",
    r"\.conv_shortcut": ".skip_connection",
    r"(downsamplers\.0)\.conv": r"\1.op",
    r"^mid_block\.resnets\.0": "middle_block.0",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^mid_block\.resnets\.1": "middle_block.2",
}
_FUSION_ORDER = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp")


def _number_unet_block(model: Any, name: str) -> str:
    """The maker's UNet is two flat lists, whose entries hold a resnet, its attention, and perhaps a resampler."""
    if not (match := re.match(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)", name)):
        return name
    side, block, kind, index = match[1], int(match[2]), match[3], int(match[4])
    blocks = getattr(model, f"{side}_blocks")
    resnets, before = len(blocks[block].resnets), sum(len(earlier.resnets) for earlier in blocks[:block])
    if side == "down":
        entry = 1 + block + before + (resnets if kind == "downsamplers" else index)
        place = f"input_blocks.{entry}.{int(kind == 'attentions')}"
    elif kind == "upsamplers":
        place = f"output_blocks.{before + resnets - 1}.{1 + hasattr(blocks[block], 'attentions')}"
    else:
        place = f"output_blocks.{before + index}.{int(kind == 'attentions')}"
    return place + name[match.end() :]


@dataclass(frozen=True)
class _Family:
    renames: dict[str, str]
    # Whether diffusers' AdaLayerNormContinuous has (scale, shift) where the maker has (shift, scale).
    swaps_scale_and_shift: bool = False
    renumber: Callable[[Any, str], str] = lambda _, name: name


_FAMILIES = {
    "FluxTransformer2DModel": _Family(_FLUX, swaps_scale_and_shift=True),
    "ChromaTransformer2DModel": _Family(_FLUX, swaps_scale_and_shift=True),
    "Flux2Transformer2DModel": _Family(_FLUX2, swaps_scale_and_shift=True),
    "QwenImageTransformer2DModel": _Family({}),
    "ZImageTransformer2DModel": _Family(_Z_IMAGE),
    "WanTransformer3DModel": _Family(_WAN),
    "WanVACETransformer3DModel": _Family(_WAN),
    "SkyReelsV2Transformer3DModel": _Family(_WAN),
    "ChronoEditTransformer3DModel": _Family(_WAN),
    # All but its face and motion encoders, which keep diffusers' names here.
    "WanAnimateTransformer3DModel": _Family(_WAN),
    "HunyuanVideoTransformer3DModel": _Family(_HUNYUAN_VIDEO, swaps_scale_and_shift=True),
    "SD3Transformer2DModel": _Family(_SD3, swaps_scale_and_shift=True),
    "UNet2DConditionModel": _Family(_UNET, renumber=_number_unet_block),
}


def maker_tensors(model: nn.Module) -> dict[str, list[Rows]]:
    """Each of the maker's tensors, as the rows of `model`'s unquantized tensors that it stacks.

    Empty for a family that has no table here. The model may be on `meta`.
    """
    if (family := _FAMILIES.get(type(model).__name__)) is None:
        return {}
    renames = [partial(re.compile(pattern).sub, theirs) for pattern, theirs in family.renames.items()]
    swapped = tuple(
        f"{name}.linear."
        for name, module in model.named_modules()
        if family.swaps_scale_and_shift and type(module).__name__ == "AdaLayerNormContinuous"
    )
    tensors: dict[str, list[Rows]] = {}
    for name, tensor in model.state_dict().items():
        theirs, count = name, len(tensor) if tensor.ndim else 1
        for rename in renames:
            theirs = rename(theirs)
        spans = [(count // 2, count), (0, count // 2)] if name.startswith(swapped) else [(0, count)]
        tensors.setdefault(family.renumber(model, theirs), []).extend(Rows(name, *span) for span in spans)
    return {name: sorted(parts, key=_place_in_fusion) for name, parts in tensors.items()}


def _place_in_fusion(part: Rows) -> int:
    return next((place for place, layer in enumerate(_FUSION_ORDER) if f".{layer}." in part.name), 0)
