"""How vLLM's, vLLM-Omni's and SGLang's models name and fuse the layers that checkpoints hold apart."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dqc.models.fusions import FUSED_IN_VLLM

# Model class -> the layers in its blocks that Omni builds in BF16, whatever the config says.
ALWAYS_DENSE = {
    "QwenImageTransformer2DModel": ("*.img_mod.1",),
    "ZImageTransformer2DModel": ("*.adaLN_modulation.0",),
}
# ...and those that it builds so under its own methods and ModelOpt's.
DENSE_IN_STOCK_METHODS = {
    "FluxTransformer2DModel": ("transformer_blocks.*", "*.norm.linear"),
    "QwenImageTransformer2DModel": ("*.txt_mod.1",),
}
# SGLang's own names for layers of Qwen-Image and Wan. It casts a layer that no entry names to FP8, under a scale of 1.
_IN_SGLANG = {
    r"(?<=\.(img|txt)_mod)\.1$": "",
    r"^(blocks\.\d+)\.attn1\.(to_(q|k|v|out))(\.0)?$": r"\1.\2",
    r"\.ffn\.net\.0\.proj$": ".ffn.fc_in",
    r"\.ffn\.net\.2$": ".ffn.fc_out",
}


def checkpoint_names(prefix: str, count: int, packed: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """For each of a server layer's `count` parts, the names that it may have in a checkpoint, the likeliest first."""
    parent, dot, own = re.sub(r"\bnet_(\d)", r"net.\1", prefix).rpartition(".")
    parts = packed.get(own) or FUSED_IN_VLLM.get(own, ())
    names = [parent + dot + part for part in (parts if len(parts) == count else [own] * count)]
    bare = [re.sub(r"^transformer(_\d)?\.", "", name) for name in names]
    return [[f"{name}.0", name] if own == "to_out" else [name] for name in bare]


def server_names(name: str) -> list[str]:
    """Every name that a checkpoint's layer may have in a server, fused or not."""
    parent, dot, own = name.rpartition(".")
    fused = [parent + dot + whole for whole, parts in FUSED_IN_VLLM.items() if own in parts]
    renamed = re.sub(r"\bnet\.(\d)", r"net_\1", re.sub(r"to_out\.0$", "to_out", name))
    return list(dict.fromkeys([name, renamed, *fused]))


def sglang_names(name: str) -> list[str]:
    """Those that are not among `server_names`."""
    return [re.sub(pattern, other, name) for pattern, other in _IN_SGLANG.items() if re.search(pattern, name)]


def fused_name(name: str) -> str:
    """The layer that a server may fuse this one into, or else its own name."""
    parent, dot, own = name.rpartition(".")
    return next((parent + dot + whole for whole, parts in FUSED_IN_VLLM.items() if own in parts), name)
