"""The projections that diffusers and vLLM fuse into one layer."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn


class Fusion(NamedTuple):
    name: str
    parts: tuple[str, ...]
    # Made by `fuse_qkv_projections`, which keeps the parts beside it.
    in_diffusers: bool = False
    # Built by vLLM's and vLLM-Omni's models in place of the parts.
    in_vllm: bool = False


FUSIONS = (
    Fusion("to_qkv", ("to_q", "to_k", "to_v"), in_diffusers=True, in_vllm=True),
    Fusion("to_kv", ("to_k", "to_v"), in_diffusers=True),
    Fusion("to_added_qkv", ("add_q_proj", "add_k_proj", "add_v_proj"), in_diffusers=True),
    Fusion("to_added_kv", ("add_k_proj", "add_v_proj"), in_diffusers=True),
    Fusion("add_kv_proj", ("add_q_proj", "add_k_proj", "add_v_proj"), in_vllm=True),
    Fusion("w13", ("w1", "w3"), in_vllm=True),
    Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj"), in_vllm=True),
    Fusion("gate_up_proj", ("gate_proj", "up_proj"), in_vllm=True),
)
FUSED_IN_DIFFUSERS = {fusion.name: fusion.parts for fusion in FUSIONS if fusion.in_diffusers}
FUSED_IN_VLLM = {fusion.name: fusion.parts for fusion in FUSIONS if fusion.in_vllm}


def fused_parts(model: nn.Module, layer_name: str) -> list[str]:
    """The layers of a diffusers model that this one stands for, if it is a fused projection."""
    parent, dot, own = layer_name.rpartition(".")
    owner = model.get_submodule(parent)
    parts = FUSED_IN_DIFFUSERS.get(own, ())
    return [parent + dot + part for part in parts if isinstance(getattr(owner, part, None), nn.Module)]
