"""MiniMax-H3, LTX-2, Krea 2, Qwen-Image 2.1 and FLUX 3, small, with no two tensors alike."""

import diffusers
import torch

from tests.support.loras import pipeline_folder

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_LTX_STREAM = HEADS | {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32}
_LTX_2_3_STREAM = _LTX_STREAM | {"gated_attn": True, "cross_attn_mod": True}


def with_audio(video):
    return video | {f"audio_{key}": value for key, value in video.items()}


NEWER_FAMILIES = {
    "MiniMax-H3": (
        "MiniMaxH3Transformer3DModel",
        HEADS
        | {"num_layers": 2, "num_refiner_layers": 1, "hidden_size": 32, "ffn_dim": 64, "text_dim": 64, "freq_dim": 32}
        | {"rope_freq_dim": 2, "time_embed_hidden_dim": 64, "time_embed_dim": 128},
    ),
    "LTX-2": ("LTX2VideoTransformer3DModel", with_audio(_LTX_STREAM) | {"num_layers": 1, "caption_channels": 32}),
    "LTX-2.3": (
        "LTX2VideoTransformer3DModel",
        with_audio(_LTX_2_3_STREAM) | {"num_layers": 1, "use_prompt_embeddings": False, "rope_type": "split"},
    ),
    "Krea 2": (
        "Krea2Transformer2DModel",
        HEADS
        | {"num_layers": 2, "num_key_value_heads": 1, "intermediate_size": 64, "axes_dims_rope": (4, 6, 6)}
        | {"text_hidden_dim": 32, "text_intermediate_size": 64, "num_text_layers": 3}
        | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2},
    ),
    "Qwen-Image 2.1": (
        "QwenImage21Transformer2DModel",
        HEADS | {"num_layers": 2, "context_in_dim": 32, "axes_dims_rope": (4, 6, 6)},
    ),
    "FLUX 3": (
        "Flux3Transformer2DModel",
        HEADS | {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 4, 4, 4)},
    ),
}


def shaken(model):
    """Norms and tables start alike, and would hide a swap."""
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def build(family, **changes):
    torch.manual_seed(0)
    class_name, config = NEWER_FAMILIES[family]
    return shaken(getattr(diffusers, class_name)(**config | changes))


def saved_for_export(model, folder):
    """The model alone, or for LTX-2 a pipeline, since ComfyUI's file holds its connectors too."""
    if isinstance(model, diffusers.LTX2VideoTransformer3DModel):
        return pipeline_folder(folder, diffusers.LTX2Pipeline, transformer=model, connectors=ltx_connectors(model))
    model.save_pretrained(folder)
    return folder


def ltx_connectors(transformer):
    """The text connectors that go with an LTX-2 transformer."""
    config = transformer.config
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    settings = {f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in sizes.items()}
    settings |= {"video_gated_attn": config.gated_attn, "audio_gated_attn": config.gated_attn}
    settings |= {"per_modality_projections": not config.use_prompt_embeddings, "rope_type": config.rope_type}
    widths = {"caption_channels": 32, "video_hidden_dim": 32, "audio_hidden_dim": 32, "text_proj_in_factor": 2}
    return shaken(diffusers.LTX2TextConnectors(**settings, **widths))
