"""`dqc inspect --against` on other tools' files, written by those tools where they can be."""

import ctypes
import json
import os

import diffusers
import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX
from tests.checkpoint import test_gguf as encoders
from tests.support import exports
from tests.support.audit import assert_sound, audited, findings
from tests.support.cli import dqc_command
from tests.support.models import CALIBRATION
from tests.support.single_files import PREFIX, descriptor, maker_state, prefixed, scaled_fp8, write
from tests.support.whole_pipelines import h3_denoiser, ltx_2

Types = gguf.GGMLQuantizationType
FUSED = "double_blocks.0.img_attn.qkv"


def tiers(names, *in_ci):
    return [pytest.param(name, marks=pytest.mark.slow if name in in_ci else pytest.mark.sweep) for name in names]


@pytest.fixture(scope="module")
def state():
    return maker_state(dqc.load(TOY_FLUX / "transformer"))


def write_gguf(path, state, kind, quantize=gguf.quantize):
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in state.items():
        fits = tensor.ndim == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        stored = kind if fits else Types.F32
        writer.add_tensor(name, (quantize if fits else gguf.quantize)(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", tiers(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ2_0"), "Q4_0"))
def test_gguf(state, tmp_path, kind):
    result = dqc_command(
        "inspect", write_gguf(tmp_path / "a.gguf", state, Types[kind]), "--against", TOY_FLUX, "--json"
    )
    assert result.exit_code == 0
    layers = [layer for layer in json.loads(result.stdout)["layers"] if layer["format"] == f"GGUF {kind}"]
    assert layers
    assert all(layer["error"] == pytest.approx(layer["expected"]) for layer in layers)


@pytest.mark.sweep
@pytest.mark.skipif("GGML_LIBRARY" not in os.environ, reason="GGML_LIBRARY must name llama.cpp's libggml-base")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "kind",
    "Q2_K Q3_K Q4_K Q5_K Q6_K Q4_0 IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M NVFP4".split(),  # noqa: SIM905
)
def test_gguf_from_llama_cpps_quantizers(state, tmp_path, kind, is_weighted):
    ggml = ctypes.CDLL(os.environ["GGML_LIBRARY"])
    if not is_weighted and ggml.ggml_quantize_requires_imatrix(int(Types[kind])) & 1:
        pytest.skip("it needs an importance matrix")

    def quantize(values, kind):
        codes = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        importance = torch.randn(values.shape[1]).exp().numpy()
        source, target, weights = (ctypes.c_void_p(array.ctypes.data) for array in (values, codes, importance))
        sizes = map(ctypes.c_int64, (0, *values.shape))
        ggml.ggml_quantize_chunk(int(kind), source, target, *sizes, weights if is_weighted else None)
        return codes

    assert_sound(audited(write_gguf(tmp_path / "a.gguf", state, Types[kind], quantize), TOY_FLUX), 0.55)


@pytest.mark.slow
def test_a_llama_whose_rows_llama_cpp_reorders(tmp_path):
    model = encoders.build("LlamaForCausalLM", tmp_path / "base")
    state = encoders.in_llama_cpps_names(model)
    writer = gguf.GGUFWriter(tmp_path / "llama.gguf", "llama")
    for name, tensor in state.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensor = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = Types.Q8_0 if tensor.ndim == 2 else Types.F32
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_sound(audited(tmp_path / "llama.gguf", tmp_path / "base"))


def kitchen_file(path, state, case, **described_as):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    from tests.checkpoint.test_comfy_kitchen import CASES

    name, layout, options, _, _ = CASES[case]
    described = {"format": name} | {key: options[key] for key in options if "convrot" in key or key == "group_size"}
    stored = dict(state)
    for key, weight in state.items():
        if weight.ndim == 2 and "blocks" in key:
            stored |= kitchen.QuantizedTensor.from_float(weight.float(), layout, **options).state_dict(key)
            layer = key.removesuffix(".weight")
            stored[f"{layer}.comfy_quant"] = descriptor(**described | (described_as if layer == FUSED else {}))
    return write(path, prefixed(PREFIX, stored))


KITCHEN = "e4m3,e5m2,int8,convrot,mxfp8,nvfp4,w4a4,w3a8,w4a8,w4a8 uniform,w4a8 zero points,w5a8,w6a8"


@pytest.mark.parametrize("case", tiers(KITCHEN.split(","), "int8", "w4a4", "w6a8"))
def test_comfy_kitchens_formats(state, tmp_path, case):
    assert_sound(audited(kitchen_file(tmp_path / "a.safetensors", state, case), TOY_FLUX))


@pytest.mark.slow
def test_a_comfyui_file_that_lost_a_rotation(state, tmp_path):
    found = findings(audited(kitchen_file(tmp_path / "a.safetensors", state, "convrot", convrot=False), TOY_FLUX))
    assert found.keys() == {f"transformer.transformer_blocks.0.attn.to_{letter}" for letter in "qkv"}
    assert {finding.cause for finding in found.values()} == {"rotation"}


@pytest.mark.slow
def test_a_plain_cast_is_sound_and_fp8_that_lost_its_scale_is_not(state, tmp_path):
    cast = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in state.items()}
    assert_sound(audited(write(tmp_path / "cast.safetensors", cast), TOY_FLUX))
    stored, _ = scaled_fp8(state, "blocks", "weight_scale")
    del stored[f"{FUSED}.weight_scale"]
    found = findings(audited(write(tmp_path / "scaled.safetensors", stored), TOY_FLUX))
    assert [finding.cause for finding in found.values()] == ["scale"] * 3


@pytest.mark.parametrize("case", tiers(exports.EXPORTS, "modelopt nvfp4-weight-only"))
def test_exported_folders(tmp_path, case):
    exports.export(case, tmp_path / "out")
    assert_sound(audited(tmp_path / "out", TOY_FLUX))


@pytest.mark.sweep
@pytest.mark.parametrize("gptq", [False, True])
@pytest.mark.parametrize("method", ["fp8", "int8", "mxfp8", "nvfp4", "w4a8", "w6a8"])
def test_files_for_comfyui(tmp_path, method, gptq):
    recipe = dqc.Recipe.of({"method": method, "gptq": gptq, "calibration": CALIBRATION | {"steps": 2}})
    quantize_files(TOY_FLUX, recipe, tmp_path / "out", layout="comfyui")
    assert_sound(audited(tmp_path / "out", TOY_FLUX), most=2)


@pytest.mark.slow
def test_a_pruned_minimax_h3(tmp_path):
    model = diffusers.MiniMaxH3Transformer3DModel.from_config(h3_denoiser().config, time_embed_dim=48)
    model.save_pretrained(base := tmp_path / "base")
    quantize_files(base, dqc.Recipe.of("fp8"), file := tmp_path / "h3.safetensors", layout="comfyui")
    result = audited(file, base)
    assert_sound(result)
    pruned = {layer.name for layer in result.layers if layer.format == "pruned"}
    tensors = load_file(file)
    write(broken := tmp_path / "broken.safetensors", tensors | {"adaln_t_table": tensors["adaln_t_table"].flip(0)})
    assert findings(audited(broken, base)).keys() == pruned != set()


@pytest.mark.slow
def test_what_a_denoisers_file_holds_of_another_component_is_checked_too(tmp_path):
    pipe = ltx_2()
    pipe.save_pretrained(base := tmp_path / "ltx")
    pipe.connectors.video_connector.transformer_blocks[0].attn1.to_q.weight.data.mul_(2)
    state = maker_state(pipe.transformer) | maker_state(pipe.connectors)
    del state["text_embedding_projection.aggregate_embed.weight"]
    file = write(tmp_path / "ltx.safetensors", prefixed(PREFIX, state))
    result = audited(file, base)
    assert list(findings(result)) == ["connectors.video_connector.transformer_blocks.0.attn1.to_q"]
    assert len(result.layers) == len(state)
    assert "connectors was not checked" in audited(file, base / "transformer").notes[0]
