"""`--format comfyui`, read as ComfyUI reads it, with comfy-kitchen, and then by dqc."""

import json
import sys
from functools import cache

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import dqc
from dqc.checkpoint.maker_names import maker_tensors
from dqc.checkpoint.tensor_files import create_file
from dqc.loading.file_to_file import quantize_files
from dqc.models.classes import build_on_meta
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command, python
from tests.support.families import FAMILIES
from tests.support.loras import factors, pipeline_folder, save
from tests.support.models import CALIBRATION, relative_error
from tests.support.single_files import descriptor

kitchen = pytest.importorskip("comfy_kitchen.tensor")

# The error of one weight in each format, with room to spare, and far below that of any misplaced row or scale.
ERRORS = {"fp8": 0.04, "int8": 0.012, "mxfp8": 0.04, "nvfp4": 0.12}
FIVE = ["FLUX.1", "FLUX.2", "Qwen-Image", "Z-Image", "Wan 2.1"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def saved(family):
        model = FAMILIES[family].build()
        for name, weight in model.named_parameters():
            if name.endswith("to_k.weight"):  # So that no part's own scale would do for a fused layer.
                weight.data *= 3
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return folder

    return saved


def export(model, recipe, out, **options):
    quantize_files(model, dqc.Recipe.of(recipe), out, layout="comfyui", **options)
    return out


def as_comfyui_loads(state, layer, shape):
    """Its own model supplies the shape."""
    described = json.loads(state[f"{layer}.comfy_quant"].numpy().tobytes())
    codes, scale = state[f"{layer}.weight"], state[f"{layer}.weight_scale"]
    layout, scales = {
        "float8_e4m3fn": lambda: ("TensorCoreFP8Layout", {"scale": scale}),
        "mxfp8": lambda: ("TensorCoreMXFP8Layout", {"scale": scale.view(torch.float8_e8m0fnu)}),
        "nvfp4": lambda: ("TensorCoreNVFP4Layout", {"scale": state[f"{layer}.weight_scale_2"], "block_scale": scale}),
        "int8_tensorwise": lambda: (
            "TensorWiseINT8Layout",
            {"scale": scale, **{key: value for key, value in described.items() if key.startswith("convrot")}},
        ),
    }[described["format"]]()
    params = getattr(kitchen, layout).Params(**scales, orig_dtype=torch.float32, orig_shape=tuple(shape))
    # Its own quantizer stores tensors of just these shapes and types.
    options = {"per_channel": True} if "INT8" in layout else {}
    own = kitchen.QuantizedTensor.from_float(torch.ones(shape), layout, **options).state_dict(f"{layer}.weight")
    assert {key: (t.shape, t.itemsize) for key, t in own.items()} == {
        k: (state[k].shape, state[k].itemsize) for k in own
    }
    assert codes.dtype == own[f"{layer}.weight"].dtype
    return kitchen.QuantizedTensor(codes, layout, params), described


def stacked(model, weights):
    """`weights`, which have diffusers' names, as the maker holds them."""
    return {
        name: torch.cat([weights[part.name][part.start : part.stop] for part in parts])
        for name, parts in maker_tensors(model).items()
    }


def dequantized(model):
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if hasattr(layer, "spec")}
    return dict(model.state_dict()) | {name: layer.dequantize(torch.float32) for name, layer in layers.items()}


@pytest.mark.parametrize("method", ERRORS)
@pytest.mark.parametrize("family", FIVE)
def test_comfy_kitchen_and_dqc_read_the_same_weights(family, method, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 1500)
    source = FAMILIES[family].model_class.from_pretrained(folder_of(family))
    file = export(folder_of(family), method, tmp_path / "model.safetensors")
    state, loaded = load_file(file), dqc.load(file, config=folder_of(family))
    again, quantized = stacked(source, dequantized(loaded)), 0
    for name, weight in stacked(source, source.state_dict()).items():
        if f"{(layer := name.removesuffix('.weight'))}.comfy_quant" not in state:
            assert torch.equal(state[name], weight)
            assert torch.equal(again[name], weight)
            continue
        theirs, described = as_comfyui_loads(state, layer, weight.shape)
        assert relative_error(theirs.dequantize(), weight) < ERRORS[method]
        torch.testing.assert_close(again[name], theirs.dequantize(), rtol=1e-5, atol=1e-6)
        assert described.get("convrot", False) == (method == "int8" and weight.shape[1] % 4 == 0)
        quantized += weight.numel()
    assert quantized == sum(row.shape[0] * row.shape[1] for row in dqc.plan_of(loaded) if row.spec) > 0
    assert relative_error(FAMILIES[family].run(loaded), FAMILIES[family].run(source)) < 2 * ERRORS[method]


@pytest.mark.parametrize("method", ["int8", "mxfp8"])
def test_where_no_scale_is_shared_the_file_is_the_model_that_dqc_would_run(method, folder_of, tmp_path):
    flux, lora = FAMILIES["FLUX.1"], tmp_path / "lora.safetensors"
    save(lora, factors("transformer.transformer_blocks.0.attn.to_k", 32, 32, alpha=0.01)[0])
    file = export(folder_of("FLUX.1"), method, tmp_path / "model.safetensors", lora=lora)
    modulation = ["*.norm*.linear"] if method == "int8" else []
    online = dqc.load(folder_of("FLUX.1"), {"method": method, "ignore": modulation}, lora=lora)
    assert torch.equal(flux.run(dqc.load(file, config=folder_of("FLUX.1"))), flux.run(online))
    with safe_open(file, "pt") as opened:
        record = json.loads(opened.metadata()["dqc"])
    assert (record["recipe"], record["loras"][0]["file"]) == ({"method": method}, lora.name)


def test_the_final_layers_halves_trade_places_when_it_is_quantized(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 700)
    state = load_file(
        export(folder_of("FLUX.1"), {"method": "nvfp4", "include": "norm_out.*"}, tmp_path / "m.safetensors")
    )
    weight, _ = as_comfyui_loads(state, "final_layer.adaLN_modulation.1", (64, 32))
    expected = FAMILIES["FLUX.1"].build().norm_out.linear.weight.roll(32, 0)
    assert relative_error(weight.dequantize(), expected) < ERRORS["nvfp4"]


def test_comfy_kitchens_int8_matmul_agrees_with_dqcs(folder_of, tmp_path, monkeypatch):
    state = load_file(export(folder_of("Wan 2.1"), "int8", tmp_path / "model.safetensors"))
    ours, x = dqc.load(folder_of("Wan 2.1"), "int8").blocks[0].ffn.net[2], torch.randn(32, 64)
    weight, _ = as_comfyui_loads(state, "blocks.0.ffn.2", (32, 64))
    our_result = ours(x)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())  # Torch's saturates on a CPU without VNNI.
    assert relative_error(torch.nn.functional.linear(x, weight, state["blocks.0.ffn.2.bias"]), our_result) < 2e-3


def as_comfyui_runs(state, layer, shape, x):
    """Its linear layer quantizes the input unless the file or the format forbids it, and comfy-kitchen multiplies."""
    weight, described = as_comfyui_loads(state, layer, shape)
    if not described.get("full_precision_matrix_mult") and described["format"] != "int8_tensorwise":
        usual = torch.ones(()) if described["format"] == "float8_e4m3fn" else None
        scale = state.get(f"{layer}.input_scale", usual)
        options = {} if scale is None else {"scale": scale}
        x = kitchen.QuantizedTensor.from_float(x, weight._layout_cls, **options).dequantize()
    return torch.nn.functional.linear(x, weight, state[f"{layer}.bias"])


@pytest.mark.parametrize("method", ERRORS)
def test_a_default_export_is_right_in_comfyui_and_any_file_is_read_as_it_runs(method, folder_of, tmp_path, monkeypatch):
    folder, layer, x = folder_of("Wan 2.1"), "blocks.0.ffn.2", 2000 * torch.randn(32, 64) * torch.rand(32, 1)
    state = load_file(file := export(folder, method, tmp_path / "model.safetensors"))
    exact = dqc.load(folder).blocks[0].ffn.net[2](x)
    described = json.loads(bytes(state[f"{layer}.comfy_quant"].tolist()))
    flipped = described | {"full_precision_matrix_mult": not described.get("full_precision_matrix_mult")}
    other = state | {f"{layer}.comfy_quant": descriptor(**flipped)}
    files = file, save(tmp_path / "other.safetensors", other)
    ours = [dqc.load(path, config=folder).blocks[0].ffn.net[2](x) for path in files]
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())
    theirs = [as_comfyui_runs(tensors, layer, (32, 64), x) for tensors in (state, other)]
    assert relative_error(theirs[0], exact) < 1.5 * ERRORS[method]
    for our_result, their_result in zip(ours, theirs, strict=True):
        assert relative_error(our_result, their_result) < 2e-3


def test_int8_leaves_modulation_unquantized(folder_of):
    plan = quantize_files(folder_of("FLUX.1"), dqc.Recipe.of("int8"), None, layout="comfyui")
    assert all(row.spec.activations for row in plan if row.spec)
    assert next(row for row in plan if row.name == "transformer_blocks.0.norm1.linear").spec is None


def test_calibration_gives_a_fused_layer_one_input_scale_and_keeps_gptqs_codes(tmp_path):
    block = "single_transformer_blocks.0"
    recipe = {"method": "fp8", "granularity": "tensor", "static_activations": True, "include": f"{block}.*"}
    recipe |= {"overrides": {"*.proj_out": {"method": "int8", "gptq": True}}, "calibration": CALIBRATION | {"steps": 1}}
    state = load_file(export(TOY_FLUX, recipe, tmp_path / "model.safetensors"))
    online = dqc.load(TOY_FLUX, recipe).transformer.get_submodule(block)
    assert online.proj_out.spec.gptq
    assert torch.equal(state["single_blocks.0.linear2.weight"], online.proj_out.fields["weight_codes"])
    assert state["single_blocks.0.linear1.input_scale"] == online.proj_mlp.fields["input_scale"]
    assert state["single_blocks.0.linear1.input_scale"].shape == ()


def test_a_folder_gets_a_file_for_each_denoiser_and_a_model_card(tmp_path):
    denoisers = {name: FAMILIES["Wan 2.1"].build() for name in ("transformer", "transformer_2")}
    wan, out = pipeline_folder(tmp_path / "wan", diffusers.WanPipeline, **denoisers), tmp_path / "out"
    command = "quantize", wan, "-m", "fp8", "--format", "comfyui", "-o"
    assert dqc_command(*command, out).exit_code == 0
    assert sorted(path.name for path in out.glob("*.safetensors")) == [
        f"wan-fp8-{name}.safetensors" for name in denoisers
    ]
    assert "ComfyUI" in (out / "README.md").read_text()
    file = tmp_path / "one.safetensors"
    assert "a file each" in dqc_command(*command, file).output
    codes = [
        dqc_command(*command, file, "--subfolder", "transformer_2", *more).exit_code for more in ([], [], ["--force"])
    ]
    assert codes == [0, 2, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == [file.name, "out", "wan"]
    torch.testing.assert_close(load_file(file), load_file(out / "wan-fp8-transformer_2.safetensors"), rtol=0, atol=0)


def test_what_comfyui_learns_from_shapes_and_flags_is_there(tmp_path):
    diffusers.QwenImageTransformer2DModel(**FAMILIES["Qwen-Image"].small, zero_cond_t=True).save_pretrained(
        tmp_path / "edit"
    )
    state = load_file(export(tmp_path / "edit", {"method": "nvfp4", "include": "*"}, tmp_path / "model.safetensors"))
    assert state["__index_timestep_zero__"].shape == (0,)
    assert state["txt_in.weight"].shape == (32, 32)
    assert json.loads(bytes(state["transformer_blocks.0.img_mod.1.comfy_quant"].tolist()))["format"] == "nvfp4"


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("mxfp4", "cannot hold mxfp4"),
        ({"method": "fp8", "activations": "fp8"}, "without static_activations"),
        ({"method": "int8", "activations": "none"}, "cannot hold int8 rotated weight-only"),
        ({"method": "fp8", "granularity": "channel"}, "cannot hold fp8( weight-only)?,"),
        ({"method": "int8", "ignore": "*.proj_mlp"}, "to_q and .*proj_mlp treated differently"),
        ({"method": "int8", "overrides": {"*.to_k": {"method": "int8", "rotation": 16}}}, "to_k treated differently"),
    ],
)
def test_what_comfyui_cannot_run_is_refused(recipe, message, folder_of):
    with pytest.raises(dqc.DqcError, match=message):
        export(folder_of("FLUX.1"), recipe, None)


def test_another_family_and_a_lora_that_the_file_would_lose_are_refused(folder_of, tmp_path):
    with pytest.raises(dqc.DqcError, match="is a SD3Transformer2DModel"):
        export(folder_of("SD3"), "fp8", None)
    lora = save(tmp_path / "lora.safetensors", factors("text_encoder.encoder.layers.0.self_attn.q_proj", 64, 64)[0])
    with pytest.raises(dqc.DqcError, match="FILE@transformer"):
        export(TOY_FLUX, "fp8", tmp_path / "out", lora=lora)
    assert not (tmp_path / "out").exists()


MEASURE = """
import sys, torch, diffusers, dqc
from pathlib import Path
from dqc.loading.file_to_file import quantize_files
from dqc.tools.memory import PeakMemory

diffusers.FluxTransformer2DModel
source, lora, out = map(Path, sys.argv[1:])
with PeakMemory(torch.device("cpu")) as peak:
    quantize_files(source, dqc.Recipe.of("fp8"), out, layout="comfyui", lora=lora, device="cpu")
print(peak.bytes - peak.start)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
def test_neither_a_fused_layer_nor_its_lora_sits_in_memory(tmp_path):
    model = build_on_meta(diffusers.FluxTransformer2DModel, {"num_layers": 0, "num_single_layers": 2}, torch.bfloat16)
    model.save_config(source := tmp_path / "source")
    places = create_file(source / "diffusion_pytorch_model.safetensors", model.state_dict())
    last = max(places.values(), key=lambda place: place.offset)
    last.write(last.numel - 1, torch.ones(1))
    stem = "lora_unet_single_blocks_0_linear1"  # 264 MB in FP32.
    lora = save(
        tmp_path / "dora.safetensors", factors(stem, 21504, 3072)[0] | {f"{stem}.dora_scale": torch.ones(1, 3072)}
    )
    result = python("-c", MEASURE, source, lora, tmp_path / "out.safetensors")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 200e6
