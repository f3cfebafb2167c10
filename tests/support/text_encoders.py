"""Each class of text encoder that dqc writes for ComfyUI, small."""

import torch
import transformers

from tests.support.newer_families import shaken

LANGUAGE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
LANGUAGE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
T5 = {"vocab_size": 64, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 2, "num_heads": 2}
_T5 = T5 | {"feed_forward_proj": "gated-gelu"}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


def _language(theta, **rope):
    special = {"bos_token_id": None, "eos_token_id": None}
    return (
        LANGUAGE | special | {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": theta, **rope}}
    )


_QWEN3_VL = {
    "text_config": _language(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True),
    "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
}
# Class -> its config.
TEXT_ENCODERS = {
    "T5EncoderModel": _T5,
    "UMT5EncoderModel": _T5,
    "Qwen3Model": _language(1e6),
    "Qwen3ForCausalLM": _language(1e6) | {"tie_word_embeddings": True},
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": _language(1e6, mrope_section=[16, 24, 24]) | {"hidden_size": 256, "rms_norm_eps": 1e-6},
        "vision_config": _QWEN_TOWER,
    },
    "Qwen3VLModel": _QWEN3_VL,
    "Qwen3VLForConditionalGeneration": _QWEN3_VL,
    "Mistral3ForConditionalGeneration": {
        "text_config": _language(1e9) | {"model_type": "mistral", "rms_norm_eps": 1e-5},
        "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 16, "patch_size": 8},
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": LANGUAGE,
        "vision_config": _TOWER | {"image_size": 16, "patch_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
}


def build_encoder(class_name, **changes):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    config = {
        key: dict(value) if isinstance(value, dict) else value for key, value in TEXT_ENCODERS[class_name].items()
    }
    config.get("text_config", config).update(changes)
    return shaken(model_class(model_class.config_class(**config)))


def saved_with_tokenizers(model, folder):
    """As a pipeline's folder has them. Each tokenizer file holds its own name."""
    model.save_pretrained(folder / "text_encoder")
    (folder / "tokenizer").mkdir()
    for name in ("spiece.model", "tokenizer.model", "tekken.json"):
        (folder / "tokenizer" / name).write_text(name)
    return folder / "text_encoder"


def encoded(model, tokens):
    return model(input_ids=tokens, output_hidden_states=True).hidden_states[-1]
