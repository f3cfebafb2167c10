"""Real mixtures of experts (MoE) at small sizes."""

import diffusers
import torch
import transformers

EXPERTS = "transformer_blocks.1.img_mlp.experts"


def _with_random_experts(model):
    """The constructors leave them empty, zero or too small to matter."""
    for weight in model.parameters():
        if weight.ndim == 3:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def nucleus(**config):
    torch.manual_seed(0)
    small = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    small |= {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "dense_moe_strategy": "all_layers"}
    small |= {"num_experts": 4, "moe_intermediate_dim": 48, "capacity_factors": 2.0}
    return _with_random_experts(diffusers.NucleusMoEImageTransformer2DModel(**small | config))


def nucleus_inputs(seed=1, width=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    image, text = (torch.randn(shape, generator=generator).to(dtype) for shape in ((1, 3 * width, 16), (1, 5, 32)))
    return {
        "hidden_states": image,
        "encoder_hidden_states": text,
        "img_shapes": [(1, 3, width)],
        "timestep": torch.tensor([0.5]),
    }


def run_nucleus(model, **options):
    return model(**nucleus_inputs(dtype=model.dtype, **options), return_dict=False)[0]


_TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
_ROUTING = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Model type -> its config. Each multiplies by its experts, or stores them, in another way.
TEXT_MIXTURES = {
    "qwen3_moe": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "gpt_oss": _TEXT | _ROUTING,
    "llama4_text": _TEXT | _ROUTING | {"intermediate_size_mlp": 48},
    "jetmoe": {key: value for key, value in _TEXT.items() if "head" not in key}
    | _ROUTING
    | {"num_key_value_heads": 2, "kv_channels": 8},
}


def text_mixture(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT_MIXTURES[kind])
    return _with_random_experts(transformers.AutoModel.from_config(config))
