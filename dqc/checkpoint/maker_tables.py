"""For each family, what its maker calls diffusers' tensors. `maker_names.py` applies the tables.

diffusers' converters go the other way only, and some need a whole checkpoint of the published size. The tests hold
these tables to them, and to ComfyUI's models.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    renames: dict[str, str]
    # The class of the modules whose first linear layer has its halves in the other order: scale and shift, or a gate.
    swapped: str = ""
    # Further renames, for a second spelling that files come in.
    variant: dict[str, str] = field(default_factory=dict)
    # The patterns below match the maker's names. These tensors have one dimension there.
    flattened: str | None = None
    # No part of the model: what training left, and what the model computes itself.
    discarded: str | None = None
    # Component -> the part of the maker's model that diffusers has moved there.
    split_off: dict[str, str] = field(default_factory=dict)
    # DiffSynth's LoRAs have these layers' rows head by head: the first head's Q, K and V, then the second's.
    interleaved: str | None = None
    renumber: Callable[[Any, str], str] = lambda _, name: name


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
_FLUX3 = {
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^timestep_embedder": "time_in",
    r"^target_timestep_embedder": "ref_time_in",
    r"linear_1\b": "in_layer",
    r"linear_2\b": "out_layer",
    r"(_modulations\.\w+)\.linear": r"\1.lin",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"^proj_out": "final_layer.image.linear",
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"\.attn\.to_([qkv])\b": r".\1_proj",
    r"\.attn\.to_out\.0": ".attn_out",
    r"\.attn\.norm_q\.weight": ".norm.query_norm.scale",
    r"\.attn\.norm_k\.weight": ".norm.key_norm.scale",
    r"\.ff\.linear_": ".mlp_",
}
_QK_NORMS = {r"\.norm_([qk])\b": r".\1_norm"}
_MINIMAX_H3 = _QK_NORMS | {
    r"^proj_in": "video_patch_proj",
    r"^audio_proj_in": "audio_patch_proj",
    r"^context_embedder": "condition_proj",
    r"^time_embedder\.linear_1": "time_embedder.proj_in",
    r"^time_embedder\.linear_2": "time_embedder.proj_out",
    r"^norm_out\.norm": "final_layer.norm",
    r"^norm_out\.linear": "final_layer.adaln_proj.linear",
    r"^proj_out": "final_layer.video_out",
    r"^audio_proj_out": "final_layer.audio_out",
    r"\b(transformer|refiner)_blocks": "blocks",
    r"\.to_[qkv]\b": ".qkv_proj",
    r"\.to_out\.0": ".out_proj",
    r"\.ff\.net\.0\.proj": ".mlp.fc1",
    r"\.ff\.net\.2": ".mlp.fc2",
}
_LTX2 = _QK_NORMS | {
    r"^(audio_)?proj_in": r"\1patchify_proj",
    r"^(audio_)?time_embed": r"\1adaln_single",
    r"^(audio_)?prompt_adaln": r"\1prompt_adaln_single",
    r"^av_cross_attn_(video|audio)_scale_shift": r"av_ca_\1_scale_shift_adaln_single",
    r"^av_cross_attn_(video|audio)_(a2v|v2a)_gate": r"av_ca_\2_gate_adaln_single",
    r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
}
_LTX2_CONNECTORS = _QK_NORMS | {
    r"^(video|audio)_connector": r"\1_embeddings_connector",
    r"\.transformer_blocks": ".transformer_1d_blocks",
    r"^(video_|audio_)?text_proj_in": r"text_embedding_projection.\1aggregate_embed",
}
_KREA2 = {
    r"^img_in": "first",
    r"^time_embed\.linear_1": "tmlp.0",
    r"^time_embed\.linear_2": "tmlp.2",
    r"^time_mod_proj": "tproj.1",
    r"^txt_in\.norm\.weight": "txtmlp.0.scale",
    r"^txt_in\.linear_1": "txtmlp.1",
    r"^txt_in\.linear_2": "txtmlp.3",
    r"^text_fusion": "txtfusion",
    r"^transformer_blocks": "blocks",
    r"^final_layer\.scale_shift_table": "last.modulation.lin",
    r"^final_layer": "last",
    r"\.scale_shift_table": ".mod.lin",
    r"\.to_([qkv])\b": r".w\1",
    r"\.to_out\.0": ".wo",
    r"\.to_gate": ".gate",
    r"\.ff\.": ".mlp.",
    r"\.norm_([qk])\b": r".qknorm.\1norm",
    r"\.norm1\b": ".prenorm",
    r"\.norm2\b": ".postnorm",
    r"norm\.weight$": "norm.scale",
}
# Predict2's, which Anima shares. Cosmos 1.0 has other names, and is left to diffusers' converter.
_COSMOS = _QK_NORMS | {
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "blocks",
    r"\.norm1\.linear_": ".adaln_modulation_self_attn.",
    r"\.norm2\.linear_": ".adaln_modulation_cross_attn.",
    r"\.norm3\.linear_": ".adaln_modulation_mlp.",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\b": r".\1_proj",
    r"\.to_out\.0": ".output_proj",
    r"\.ff\.net\.0\.proj": ".mlp.layer1",
    r"\.ff\.net\.2": ".mlp.layer2",
}
_IDEOGRAM4 = {r"\.to_[qkv]\b": ".qkv", r"\.to_out\.0": ".o"}
# ComfyUI's text encoders have the language model at the top, and the vision tower beside it.
_LANGUAGE_FIRST = {r"^model\.(?!language_model)": "", r"^model\.language_model": "model"}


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


_ADA_NORM = "AdaLayerNormContinuous"
# By the model's class.
FAMILIES = {
    "FluxTransformer2DModel": Family(_FLUX, _ADA_NORM),
    "ChromaTransformer2DModel": Family(_FLUX, _ADA_NORM),
    "Flux2Transformer2DModel": Family(_FLUX2, _ADA_NORM),
    "Flux3Transformer2DModel": Family(
        _FLUX3, "Flux3AdaLayerNorm", variant={r"\.[qkv]_proj": ".qkv"}, discarded=r"repa_projectors\."
    ),
    "QwenImageTransformer2DModel": Family({}),
    "QwenImage21Transformer2DModel": Family({r"\.img_mlp\.(gate_layer|proj)\b": ".img_mlp.gate_up"}),
    "ZImageTransformer2DModel": Family(_Z_IMAGE),
    "WanTransformer3DModel": Family(_WAN),
    "WanVACETransformer3DModel": Family(_WAN),
    "SkyReelsV2Transformer3DModel": Family(_WAN),
    "ChronoEditTransformer3DModel": Family(_WAN),
    # All but its face and motion encoders, which keep diffusers' names here.
    "WanAnimateTransformer3DModel": Family(_WAN),
    "HunyuanVideoTransformer3DModel": Family(_HUNYUAN_VIDEO, _ADA_NORM),
    "MiniMaxH3Transformer3DModel": Family(
        _MINIMAX_H3, "SwiGLU", discarded=r"rope\.inv_freq$", interleaved=r".*\.qkv_proj\."
    ),
    "LTX2VideoTransformer3DModel": Family(
        _LTX2, split_off={"connectors": r"(video|audio)_embeddings_connector|text_embedding_projection"}
    ),
    "LTX2TextConnectors": Family(_LTX2_CONNECTORS),
    "Krea2Transformer2DModel": Family(_KREA2, flattened=r".*\.mod\.lin$"),
    "CosmosTransformer3DModel": Family(
        _COSMOS, discarded=r"accum_|pos_embedder\.|.*_extra_state$", split_off={"text_conditioner": "llm_adapter"}
    ),
    "AnimaTextConditioner": Family({"^": "llm_adapter."}),
    "Ideogram4Transformer2DModel": Family(_IDEOGRAM4, discarded=r".*\.comfy_attention\.config$"),
    "Ideogram46Transformer2DModel": Family(_IDEOGRAM4, discarded=r".*\.comfy_attention\.config$"),
    "SD3Transformer2DModel": Family(_SD3, _ADA_NORM),
    "UNet2DConditionModel": Family(_UNET, renumber=_number_unet_block),
    "T5EncoderModel": Family({}),
    "UMT5EncoderModel": Family({}),
    "Qwen3Model": Family({"^": "model."}),
    "Qwen3ForCausalLM": Family({}),
    "Qwen2_5_VLForConditionalGeneration": Family(_LANGUAGE_FIRST),
    "Qwen3VLModel": Family({"^": "model."}),
    "Qwen3VLForConditionalGeneration": Family({}, variant=_LANGUAGE_FIRST),
    "Mistral3ForConditionalGeneration": Family(_LANGUAGE_FIRST),
    "Gemma3ForConditionalGeneration": Family(_LANGUAGE_FIRST | {r"^vision_tower(\.vision_model)?": "vision_model"}),
}
