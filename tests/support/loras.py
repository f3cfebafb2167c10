import peft
import torch
from peft.utils import get_peft_model_state_dict

from tests.support.models import toy

TARGETS = ["to_q", "to_v", "proj_mlp", "norm1.linear", "x_embedder"]


def write_lora(folder, seed, strength=0.03, rank=4, text_encoder=False, **options):
    """A LoRA for the toy FLUX, saved as diffusers' training scripts save one."""
    pipe = toy(dtype="float32")
    torch.manual_seed(seed)
    arguments = {}
    parts = {"transformer": TARGETS} | ({"text_encoder": ["q_proj", "v_proj"]} if text_encoder else {})
    for part, targets in parts.items():
        config, model = (
            peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, **options),
            getattr(pipe, part),
        )
        model.add_adapter(config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=strength)
        arguments[f"{part}_lora_layers"] = get_peft_model_state_dict(model)
        arguments[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights(folder, weight_name=f"lora-{seed}.safetensors", **arguments)
    return folder / f"lora-{seed}.safetensors"
