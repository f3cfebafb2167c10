"""ComfyUI's formats, written and dequantized by comfy-kitchen, in FLUX's maker's names and fused layers."""

import json

import diffusers
import pytest
import torch

import dqc
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from tests.support.families import FAMILIES
from tests.support.models import relative_error
from tests.support.single_files import PREFIX, assert_holds, descriptor, maker_state, prefixed, set_maker_state, write

kitchen = pytest.importorskip("comfy_kitchen.tensor")
FLUX = FAMILIES["FLUX.1"]
ROTATED = {"convrot_groupsize": 64}
W4A8 = "AsymW4A8Int8Layout"
# Name -> ComfyUI's format, comfy-kitchen's layout and its options, the method that dqc runs, and its note.
CASES = {
    "e4m3": ("float8_e4m3fn", "TensorCoreFP8Layout", {}, "fp8", None),
    "e5m2": ("float8_e5m2", "TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}, "none", "E5M2 with scales"),
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {}, "int8", None),
    "convrot": (
        "int8_tensorwise",
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True} | ROTATED,
        "int8",
        None,
    ),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}, "mxfp8", None),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}, "nvfp4", None),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", ROTATED, "none", "W4A4"),
    "w3a8": ("asym_w4a8_int8", W4A8, {"bits": 3} | ROTATED, "int8", "W3A8"),
    "w4a8": ("asym_w4a8_int8", W4A8, ROTATED, "int8", "W4A8"),
    "w4a8 uniform": ("asym_w4a8_int8", W4A8, {"codebook": False, "group_size": 32} | ROTATED, "int8", "W4A8"),
    "w4a8 zero points": ("asym_w4a8_int8", W4A8, {"symmetric": False} | ROTATED, "none", "W4A8 with zero points"),
    "w5a8": ("asym_w4a8_int8", W4A8, {"bits": 5, "scale_search": False} | ROTATED, "int8", "W5A8"),
    "w6a8": ("w6a8_int8", W4A8, {"bits": 6, "scale_search": False} | ROTATED, "int8", "W6A8"),
}


def comfy_file(folder, case, heads, head_dim, in_header=False):
    """Return the file, and a model that holds what comfy-kitchen reads from it."""
    name, layout, options, _, _ = CASES[case]
    sizes = {"num_attention_heads": heads, "attention_head_dim": head_dim, "axes_dims_rope": (head_dim - 4, 2, 2)}
    model = diffusers.FluxTransformer2DModel(**FLUX.small | sizes | {"num_layers": 1, "num_single_layers": 1}).eval()
    model.save_config(folder)
    described = {"format": name} | {k: v for k, v in options.items() if "convrot" in k or k == "group_size"}
    stored, meant, layers = maker_state(model), maker_state(model), {}
    for key, weight in meant.items():
        if weight.ndim == 2 and ("blocks" in key or "adaLN" in key):
            # Rows of unlike sizes, so that a scale in the wrong place shows.
            quantized = kitchen.QuantizedTensor.from_float(weight * torch.rand(len(weight), 1), layout, **options)
            stored |= quantized.state_dict(key)
            meant[key], layers[key.removesuffix(".weight")] = quantized.dequantize(), described
    set_maker_state(model, meant)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if in_header else {}
    stored |= {} if in_header else {f"{layer}.comfy_quant": descriptor(**described) for layer in layers}
    return write(folder / "flux.safetensors", prefixed(PREFIX, stored), **metadata), model


@pytest.mark.parametrize("case", CASES)
def test_each_format_gives_comfy_kitchens_weights(tmp_path, caplog, monkeypatch, case):
    monkeypatch.setattr("dqc.checkpoint.tensor_files.COPY_PIECE", 5_000)  # Pieces end within rows and tiles.
    file, model = comfy_file(tmp_path, case, heads=4, head_dim=16, in_header=case in ("mxfp8", "w4a8"))
    opened, (method, note) = dqc.load(file, config=tmp_path, dtype="float32"), CASES[case][3:]
    assert_holds(opened, model.state_dict(), rtol=1e-5, atol=1e-7)
    assert {row.method for row in dqc.plan_of(opened) if "blocks" in row.name or "norm_out" in row.name} == {method}
    assert relative_error(FLUX.run(opened), FLUX.run(model)) < (0.15 if case == "nvfp4" else 0.04)
    assert (f"× {note})" in caplog.text) if note else ("dequantized" not in caplog.text)
    (stored,) = open_source(file, HubOptions(config=tmp_path)).models.values()
    assert stored.unrounded_formats == ((note,) if method == "none" else ())


@pytest.mark.parametrize("case", ["mxfp8", "nvfp4"])
def test_padding_is_cut_off_before_a_fused_layer_is_split(tmp_path, case):
    file, model = comfy_file(tmp_path, case, heads=3, head_dim=12)
    opened = dqc.load(file, config=tmp_path)
    assert opened.transformer_blocks[0].attn.to_k.spec.method == case
    assert_holds(opened, model.state_dict(), rtol=1e-5, atol=1e-7)
    dqc.save(opened, tmp_path / "saved")
    assert torch.equal(FLUX.run(dqc.load(tmp_path / "saved")), FLUX.run(opened))
