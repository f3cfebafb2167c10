"""Single files as models' makers and ComfyUI write them."""

import json
import re

import torch
from safetensors.torch import save_file

from dqc.checkpoint.maker_names import maker_tensors

PREFIX = "model.diffusion_model."


def maker_state(model):
    state = model.state_dict()
    return {
        name: torch.cat([state[part.name][part.start : part.stop] for part in parts])
        for name, parts in maker_tensors(model).items()
    }


def set_maker_state(model, stored):
    state = model.state_dict()
    for name, parts in maker_tensors(model).items():
        for part, rows in zip(parts, stored[name].split([p.stop - p.start for p in parts]), strict=True):
            state[part.name][part.start : part.stop] = rows


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def renamed(state, rules):
    for ours, theirs in rules.items():
        state = {re.sub(ours, theirs, name): tensor for name, tensor in state.items()}
    return state


def descriptor(**keys):
    return torch.tensor(list(json.dumps(keys).encode()), dtype=torch.uint8)


def scaled_fp8(state, pattern, spelling="scale_weight", dtype=torch.float8_e4m3fn):
    """The matching matrices as FP8 under one scale, and the state that this stands for."""
    stored, meant = dict(state), dict(state)
    for name, weight in state.items():
        if weight.ndim >= 2 and name.endswith(".weight") and re.search(pattern, name):
            scale = weight.float().abs().max() / torch.finfo(dtype).max
            stored |= {name: (weight / scale).to(dtype), name.removesuffix("weight") + spelling: scale}
            meant[name] = stored[name].float() * scale
    return stored, meant


def write(path, state, **metadata):
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path, {"format": "pt", **metadata})
    return path


def assert_holds(opened, state, **tolerances):
    """`opened` may be quantized."""
    held = opened.state_dict()
    for name, expected in state.items():
        torch.testing.assert_close(
            held[name].float(), expected.float(), msg=lambda text, name=name: f"{name}: {text}", **tolerances
        )
