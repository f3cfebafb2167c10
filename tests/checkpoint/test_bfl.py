"""Black Forest Labs' own FP8 and NVFP4 files. diffusers quantizes them, and is the oracle."""

import diffusers
import pytest
import torch

import dqc
from dqc.checkpoint.foreign import swizzle
from tests.support.single_files import assert_holds, maker_state, set_maker_state, write

bfl = pytest.importorskip("diffusers.quantizers.bfl.utils")
LABELS = {"fp8r": "fp8", "nvfp4": "nvfp4 static"}


@pytest.fixture
def model(tmp_path):
    """Its NVFP4 scales would keep their shape if they were swizzled."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "joint_attention_dim": 32, "timestep_guidance_channels": 32, "mlp_ratio": 1.0}
    model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    for weight in model.parameters():
        weight.data.normal_(std=0.05)
    model.save_config(tmp_path)
    return model


def quantized(model, scheme):
    """The file's tensors. The model is left with the values that they stand for."""
    stored, meant = maker_state(model), maker_state(model)
    for name in [name for name, weight in stored.items() if weight.ndim == 2 and "blocks" in name]:
        parts = getattr(bfl, f"quantize_{scheme}")(stored[name])
        stored |= dict(zip((name, f"{name}_scale", f"{name}_scale_2"), parts, strict=False))
        meant[name] = getattr(bfl, f"dequantize_{scheme}")(*parts)
        if scheme == "nvfp4":
            stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.01)
    set_maker_state(model, meant)
    return stored


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize("scheme", LABELS)
def test_it_keeps_its_codes_whether_or_not_the_header_names_them(model, tmp_path, scheme, is_stated):
    header = {"quantization": scheme} if is_stated else {}
    opened = dqc.load(write(tmp_path / "file.safetensors", quantized(model, scheme), **header), config=tmp_path)
    assert_holds(opened, model.state_dict(), rtol=1e-6, atol=0)
    assert {row.label for row in dqc.plan_of(opened) if "blocks" in row.name} == {LABELS[scheme]}


def test_comfyuis_nvfp4_that_lost_its_header_is_not_taken_for_it(model, tmp_path):
    stored = quantized(model, "nvfp4")
    for name in [name for name in stored if name.endswith("weight_scale")]:
        assert swizzle.swizzled_shape(*stored[name].shape) == stored[name].shape
        stored[name] = swizzle.swizzle(stored[name])
        stored[name.removesuffix("_scale")] = swizzle.swap_nibbles(stored[name.removesuffix("_scale")])
    with pytest.raises(dqc.DqcError, match="does not say how"):
        dqc.load(write(tmp_path / "file.safetensors", stored), config=tmp_path)


def test_a_missing_scale_is_an_error(model, tmp_path):
    stored = quantized(model, "fp8r")
    del stored["single_blocks.0.linear2.weight_scale"]
    with pytest.raises(dqc.DqcError, match="lacks the weight_scale"):
        dqc.load(write(tmp_path / "file.safetensors", stored, quantization="fp8r"), config=tmp_path)
