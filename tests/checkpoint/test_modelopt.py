"""ModelOpt's exports. The sweep has nvidia-modelopt write them, if it is installed; the others imitate its layouts."""

import copy
import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import dqc
from dqc.checkpoint.foreign import swizzle
from dqc.quant_methods import fp4
from tests.support.models import relative_error
from tests.support.single_files import write

LAYER, E4M3 = "blocks.0.ffn.net.2", torch.float8_e4m3fn


def wan(heads, inner):
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel((1, 2, 2), heads, 32, num_layers=1, text_dim=32, freq_dim=32, ffn_dim=inner)
    for weight in model.parameters():
        weight.data.normal_(std=0.05) if weight.ndim > 1 else None
    return model.eval()


def run(model):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    return model(noise(1, 16, 2, 4, 4), torch.tensor([500.0]), noise(1, 5, 32)).sample


def opened(folder, fields, settings, heads=3, inner=160):
    """`LAYER`, which is [32 × heads, inner], from these tensors."""
    model = wan(heads, inner)
    config = json.loads(model.to_json_string()) | {"quantization_config": {"quant_method": "modelopt", **settings}}
    (folder / "config.json").write_text(json.dumps(config))
    stored = model.state_dict() | {f"{LAYER}.{name}": tensor for name, tensor in fields.items()}
    write(folder / "diffusion_pytorch_model.safetensors", stored)
    loaded = dqc.load(folder, dtype="float32")
    return loaded.get_submodule(LAYER).weight.float(), next(
        row.label for row in dqc.plan_of(loaded) if row.name == LAYER
    )


def test_int8_is_static_and_smoothed(tmp_path):
    codes, scales, smoothing = torch.randint(-128, 128, (96, 160)), torch.rand(96), torch.rand(160)
    fields = {
        "weight": codes.char(),
        "weight_scale": scales,
        "input_scale": torch.ones(()),
        "pre_quant_scale": smoothing,
    }
    weight, label = opened(tmp_path, fields, {"quant_algo": "W8A8_SQ_PER_CHANNEL"})
    torch.testing.assert_close(weight, codes * scales[:, None] * smoothing)
    assert label == "int8 unrotated smoothed static"


@pytest.mark.parametrize(("side", "label"), [(128, "fp8 128×128 weight-only"), (64, "none")])
def test_fp8_blocks_have_their_stated_size_even_where_smaller_ones_would_tile(tmp_path, side, label):
    codes, scales = torch.randn(96, 160).to(E4M3), torch.rand(-(-96 // side), 1, -(-160 // side), 1)
    result = opened(
        tmp_path, {"weight": codes, "weight_scale": scales}, {"quant_algo": "FP8_PB_WO", "group_size": side}
    )
    torch.testing.assert_close(result[0], codes.float() * scales[:, 0, :, 0].kron(torch.ones(side, side))[:96, :160])
    assert result[1] == label


@pytest.mark.parametrize(("algorithm", "label"), [("MXFP4", "mxfp4"), ("W4A8_MXFP4_FP8", "none")])
def test_mxfp4(tmp_path, algorithm, label):
    codes, exponents = torch.randint(256, (96, 80), dtype=torch.uint8), torch.randint(-5, 0, (96, 5))
    result = opened(tmp_path, {"weight": codes, "weight_scale": (exponents + 127).byte()}, {"quant_algo": algorithm})
    assert torch.equal(result[0], fp4.E2M1.decode(codes) * exponents.exp2().repeat_interleave(32, 1))
    assert result[1] == label


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize(("heads", "inner"), [(3, 144), (4, 144), (4, 128)])
def test_padded_nvfp4(tmp_path, heads, inner, is_swizzled):
    quantized = dqc.quant_methods.spec_for("nvfp4").weights.quantize(wan(heads, inner).get_submodule(LAYER).weight)
    codes, scales = (
        F.pad(part.view(torch.uint8), (0, -part.shape[1] % 16)) for part in (quantized.codes, quantized.scales)
    )
    scales = swizzle.swizzle(scales) if is_swizzled else scales
    fields = {"weight": codes, "weight_scale": scales.view(E4M3), "weight_scale_2": quantized.outer_scales.view(())}
    weight, label = opened(tmp_path, fields, {"quant_algo": "W4A16_NVFP4"}, heads, inner)
    assert torch.equal(weight, quantized.dequantize())
    assert label == "nvfp4 weight-only"


def as_modelopt_reads(state, layer, block):
    from modelopt.torch.quantization import qtensor

    codes, scale = state[f"{layer}.weight"], state[f"{layer}.weight_scale"]
    shape = torch.Size((len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)))
    if codes.dtype == torch.uint8 and scale.dtype == E4M3:
        kind, options = (
            qtensor.NVFP4QTensor,
            {"double_scale": state[f"{layer}.weight_scale_2"], "block_sizes": {-1: 16}},
        )
    elif scale.dtype == torch.uint8:
        kind, options = (
            qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor,
            {"block_sizes": {-1: 32}},
        )
    elif block:
        scale = scale.view(-(-shape[0] // block), -1)
        kind, options = qtensor.FP8QTensor, {"block_sizes": {-1: block, -2: block}}
    else:
        kind, options, scale = (
            qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor,
            {},
            scale.view(-1, 1),
        )
    weight = kind(shape, torch.float32, codes).dequantize(scale=scale, **options)
    if f"{layer}.svdquant_lora_a" in state:
        weight = weight + state[f"{layer}.svdquant_lora_b"] @ state[f"{layer}.svdquant_lora_a"]
    return weight * state.get(f"{layer}.pre_quant_scale", 1)


PADDED, SWIZZLED = {"padding_strategy": "row_col"}, {"enable_swizzle_layout": True}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("preset", "sizes", "options", "label"),
    [
        ("INT8_DEFAULT", (3, 160), {}, "int8 unrotated static"),
        ("INT8_SMOOTHQUANT", (3, 160), {}, "int8 unrotated smoothed static"),
        ("INT8_WEIGHT_ONLY", (3, 160), {}, "int8 unrotated weight-only"),
        ("FP8_DEFAULT", (3, 160), {}, "fp8 per-tensor static"),
        ("FP8_PER_CHANNEL_PER_TOKEN", (3, 160), {}, "fp8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", (8, 384), {}, "fp8 128×128 weight-only"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", (5, 288), {}, "fp8 128×128 weight-only"),
        ("MXFP8_DEFAULT", (3, 160), {}, "mxfp8"),
        ("MXFP4_DEFAULT", (3, 160), {}, "mxfp4"),
        ("W4A8_MXFP4_FP8", (3, 160), {}, "none"),
        ("W4A16_NVFP4", (3, 160), {}, "nvfp4 weight-only"),
        ("NVFP4_AWQ_LITE", (3, 160), {}, "nvfp4 smoothed static"),
        ("NVFP4_SVDQUANT_DEFAULT", (3, 160), {}, "nvfp4 smoothed rank-32 static"),
        *(
            ("NVFP4_DEFAULT", sizes, options, "nvfp4 static")
            for sizes in ((3, 144), (4, 128))
            for options in ({}, PADDED, SWIZZLED, PADDED | SWIZZLED, {"padding_strategy": "row"})
        ),
    ],
    ids=str,
)
def test_modelopts_own_exports_give_its_dequantizers_weights(tmp_path, monkeypatch, preset, sizes, options, label):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    if "AWQ" in preset or "SVD" in preset:  # Their search for a smoothing scale simulates NVFP4, which needs a GPU.
        monkeypatch.setattr(mtq.nn.TensorQuantizer, "_fake_quantize", lambda self, values: values.to(E4M3).float())

    def export(folder, **options):
        config = copy.deepcopy(getattr(mtq, f"{preset}_CFG"))
        # In NVFP4, even disabled, ModelOpt's 3-D convolution needs a GPU.
        config["quant_cfg"].append({"quantizer_name": "*patch_embedding*", "cfg": {"num_bits": 8}, "enable": False})
        export_hf_checkpoint(mtq.quantize(wan(*sizes), config, run), export_dir=folder, **options)

    export(tmp_path / "plain")  # ModelOpt cannot read back its padded or swizzled scales.
    export(tmp_path / "out", **options)
    state = load_file(tmp_path / "plain" / "diffusion_pytorch_model.safetensors")
    model = dqc.load(tmp_path / "out", dtype="float32")
    layers = [name.removesuffix(".weight_scale") for name in state if name.endswith(".weight_scale")]
    assert len(layers) >= 10
    for layer in layers:
        expected = as_modelopt_reads(state, layer, 128 * ("BLOCK" in preset))
        # dqc holds a low-rank branch in BF16.
        assert relative_error(model.get_submodule(layer).weight.float(), expected) < (4e-3 if "SVD" in preset else 1e-6)
    assert next(row.label for row in dqc.plan_of(model) if row.name == LAYER) == label
    assert relative_error(run(model), run(wan(*sizes))) < (0.25 if "FP4" in preset else 0.06)
