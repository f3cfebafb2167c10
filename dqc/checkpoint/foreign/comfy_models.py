"""The models that dqc writes for ComfyUI, and what ComfyUI wants in their files besides the weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.foreign.bundles import MODEL_FLAGS
from dqc.checkpoint.maker_names import MakerTensors, spellings

H3, LTX2 = "MiniMaxH3Transformer3DModel", "LTX2VideoTransformer3DModel"
# Class -> its name for people.
DENOISERS = {
    "FluxTransformer2DModel": "FLUX.1",
    "Flux2Transformer2DModel": "FLUX.2",
    "Flux3Transformer2DModel": "FLUX 3",
    "QwenImageTransformer2DModel": "Qwen-Image",
    "QwenImage21Transformer2DModel": "Qwen-Image 2.1",
    "ZImageTransformer2DModel": "Z-Image",
    "Krea2Transformer2DModel": "Krea 2",
    "WanTransformer3DModel": "Wan",
    "WanVACETransformer3DModel": "Wan",
    H3: "MiniMax-H3",
    LTX2: "LTX-2",
}
TEXT_ENCODERS = {
    "T5EncoderModel": "T5",
    "UMT5EncoderModel": "UMT5",
    "Qwen3Model": "Qwen3",
    "Qwen3ForCausalLM": "Qwen3",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2.5-VL",
    "Qwen3VLModel": "Qwen3-VL",
    "Qwen3VLForConditionalGeneration": "Qwen3-VL",
    "Mistral3ForConditionalGeneration": "Mistral 3",
    "Gemma3ForConditionalGeneration": "Gemma 3",
}
# ComfyUI brings the other tokenizers itself. Class -> the tensor that it reads, and the file that this holds.
TOKENIZERS = {
    "UMT5EncoderModel": ("spiece_model", "spiece.model"),
    "Gemma3ForConditionalGeneration": ("spiece_model", "tokenizer.model"),
    "Mistral3ForConditionalGeneration": ("tekken_model", "tekken.json"),
}
TIME_TABLE = "adaln_t_table"
# The layers of Qwen3-VL that MiniMax-H3 runs. ComfyUI knows an encoder this deep by other names than the small ones.
_H3_ENCODER_LAYERS = 50
# ComfyUI's setting -> diffusers'. The rest are spelt alike.
_LTX2_SETTINGS = {
    "positional_embedding_theta": "rope_theta",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
    "apply_gated_attention": "gated_attn",
    "cross_attention_adaln": "cross_attn_mod",
    **{key: key for key in ("caption_channels", "vae_scale_factors", "timestep_scale_multiplier", "rope_type")},
    "use_prompt_adaln_single": "use_prompt_adaln_single",
    **{
        stream + key: stream + key
        for stream in ("", "audio_")
        for key in ("in_channels", "cross_attention_dim", "attention_head_dim", "num_attention_heads", "ff_bias")
    },
}
_CONNECTOR_SETTINGS = {
    "connector_apply_gated_attention": "video_gated_attn",
    "connector_num_layers": "video_connector_num_layers",
    "connector_attention_head_dim": "video_connector_attention_head_dim",
    "connector_num_attention_heads": "video_connector_num_attention_heads",
    "audio_connector_attention_head_dim": "audio_connector_attention_head_dim",
    "audio_connector_num_attention_heads": "audio_connector_num_attention_heads",
}


def comfy_tensors(model: Any) -> MakerTensors:
    """`model` is unquantized."""
    usual, *others = spellings(model)
    is_qwen3_vl = type(model).__name__ == "Qwen3VLForConditionalGeneration"
    if is_qwen3_vl and model.config.text_config.num_hidden_layers >= _H3_ENCODER_LAYERS:
        return others[0]
    return {name: parts for name, parts in usual.items() if not is_left_out(parts[0].name)}


def is_left_out(tensor: str) -> bool:
    """LTX-2's projection of the text, which ComfyUI loads with the text encoder, from a file of its own."""
    return tensor.startswith(("text_proj_in.", "video_text_proj_in.", "audio_text_proj_in."))


def extra_tensors(model: Any) -> dict[str, Tensor]:
    """What diffusers keeps in the config or computes, and ComfyUI learns from a tensor."""
    extras = {flag: torch.empty(0) for flag, setting in MODEL_FLAGS.items() if getattr(model.config, setting, False)}
    if type(model).__name__ == H3:
        extras["rope.inv_freq"] = model.rope.inv_freq
    return extras


def file_as_tensor(path: Path) -> Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)


def header_of(model: Any, connectors: Any = None) -> dict[str, str]:
    """The settings that no shape tells. Without them ComfyUI takes LTX-2 for an older model, and says nothing."""
    config = model.config
    if type(model).__name__ == H3:
        settings = {key: config[key] for key in ("norm_eps", "qk_norm_eps", "final_norm_eps")}
    elif type(model).__name__ == LTX2:
        settings = {theirs: config[ours] for theirs, ours in _LTX2_SETTINGS.items() if ours in config}
        settings |= {theirs: connectors.config[ours] for theirs, ours in _CONNECTOR_SETTINGS.items()}
        settings |= {
            "positional_embedding_max_pos": [config.pos_embed_max_pos, config.base_height, config.base_width],
            "audio_positional_embedding_max_pos": [config.audio_pos_embed_max_pos],
            "causal_temporal_positioning": config.causal_offset == 1,
            "use_middle_indices_grid": True,
            "frequencies_precision": "float64" if config.rope_double_precision else "float32",
            "caption_proj_before_connector": not config.use_prompt_embeddings,
            "caption_projection_first_linear": False,
        }
    else:
        return {}
    return {"config": json.dumps({"transformer": settings})}


def is_pruned_away(model: Any, layer: str) -> bool:
    """Whether a pruned file has a table in this layer's place, or has it much narrower."""
    is_of_time = layer.startswith("time_embedder.") or layer.endswith(("adaln_proj.linear", "norm_out.linear"))
    return type(model).__name__ == H3 and is_of_time
