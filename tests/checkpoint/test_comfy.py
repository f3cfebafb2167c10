"""ComfyUI's files, written here in numpy from their description, with FLUX's maker's names and fused layers."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES, wan_as_its_maker_names_it
from tests.support.models import QUICK, relative_error, toy

FOUR = (1 - 2 * np.eye(4, dtype="f")[::-1]) / 2
HADAMARD = np.kron(FOUR, FOUR)
KINDS = ("scaled_fp8", "float8_e4m3fn", "int8_tensorwise", "convrot")


def descriptor(**keys):
    return torch.tensor(list(json.dumps(keys).encode()), dtype=torch.uint8)


def quantize(layer, weight, kind):
    """The layer's tensors, and the dense weight that they stand for."""
    turn = np.kron(np.eye(weight.shape[1] // 16, dtype="f"), HADAMARD) if kind == "convrot" else None
    values = weight.float().numpy() if turn is None else weight.float().numpy() @ turn
    if "8_e4m3" in kind or kind == "scaled_fp8":
        scale = np.abs(values).max() / np.float32(448)
        codes = (values / scale).astype(ml_dtypes.float8_e4m3fn).astype("f")
        tensors = {"weight": torch.tensor(codes).to(torch.float8_e4m3fn)}
    else:
        scale = np.abs(values).max(1, keepdims=True) / np.float32(127)
        codes = np.rint(values / scale)
        tensors = {"weight": torch.tensor(codes).to(torch.int8)}
    tensors["scale_weight" if kind == "scaled_fp8" else "weight_scale"] = torch.tensor(scale)
    if kind != "scaled_fp8":
        rotation = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
        tensors["comfy_quant"] = descriptor(**rotation if kind == "convrot" else {"format": kind})
    dense = torch.tensor(codes * scale if turn is None else codes * scale @ turn)
    return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}, dense


def write(path, state, pattern, kind, prefix=""):
    """Return the state that the file stands for."""
    stored, dense = {"scaled_fp8": torch.zeros(0)} if kind == "scaled_fp8" else {}, dict(state)
    for name, tensor in state.items():
        if re.search(pattern, name) and tensor.ndim == 2 and name.endswith(".weight"):
            own, dense[name] = quantize(name.removesuffix(".weight"), tensor, kind)
            stored |= own
        else:
            stored[name] = tensor
    save_file({prefix + name: tensor.contiguous() for name, tensor in stored.items()}, path)
    return dense


@pytest.mark.parametrize("kind", KINDS)
def test_renamed_layers_open_with_their_own_codes(tmp_path, kind):
    family = FAMILIES["Wan 2.1"]
    model = family.build()
    model.save_config(tmp_path)
    dense = write(
        tmp_path / "wan.safetensors", wan_as_its_maker_names_it(model), r"ffn\.2", kind, "model.diffusion_model."
    )
    opened = dqc.load(tmp_path / "wan.safetensors", config=tmp_path)
    torch.testing.assert_close(opened.blocks[1].ffn.net[2].dequantize(), dense["blocks.1.ffn.2.weight"])
    assert 0 < relative_error(family.run(opened), family.run(model)) < 0.03


def test_compare_and_inspect_take_a_file(tmp_path):
    write(file := tmp_path / "toy.safetensors", toy().transformer.state_dict(), "blocks", "convrot")
    (candidate,) = dqc.compare(TOY_FLUX, [file], ["a red circle"], local_files_only=True, **QUICK).candidates
    assert 35 < candidate.psnr.mean < 100
    assert "int8" in dqc_command("inspect", file, "--config", TOY_FLUX).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale": None}, "lacks the weight_scale"),
        ({"comfy_quant": descriptor(format="nvfp4")}, "should be nvfp4, but is torch.int8"),
        ({"comfy_quant": descriptor(format="svdquant_w4a4")}, "dqc reads only: float8_e4m3fn"),
        ({"comfy_quant": descriptor(format="int8_tensorwise", convrot=True, convrot_groupsize=1024)}, "up to 256"),
        ({"comfy_quant": torch.tensor([123], dtype=torch.uint8)}, "does not say how"),
    ],
)
def test_what_is_missing_or_unknown_is_an_error(tmp_path, change, message):
    state, layer = dict(toy().transformer.state_dict()), "transformer_blocks.0.attn.to_q"
    state |= quantize(layer, state[f"{layer}.weight"], "int8_tensorwise")[0] | {
        f"{layer}.{k}": v for k, v in change.items()
    }
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "toy.safetensors")
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(tmp_path / "toy.safetensors", config=TOY_FLUX)
