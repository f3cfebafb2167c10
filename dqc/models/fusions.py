"""The projections that diffusers and vLLM fuse into one layer."""

from __future__ import annotations

from torch import nn

# Made by `fuse_qkv_projections`, which keeps the parts beside them.
FUSED_IN_DIFFUSERS: dict[str, tuple[str, ...]] = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
# Built by vLLM's and vLLM-Omni's models in place of the parts.
FUSED_IN_VLLM: dict[str, tuple[str, ...]] = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "w13": ("w1", "w3"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def fused_parts(model: nn.Module, layer_name: str) -> list[str]:
    """The layers of a diffusers model that this one stands for, if it is a fused projection."""
    parent, dot, own = layer_name.rpartition(".")
    owner = model.get_submodule(parent)
    parts = FUSED_IN_DIFFUSERS.get(own, ())
    return [parent + dot + part for part in parts if isinstance(getattr(owner, part, None), nn.Module)]
