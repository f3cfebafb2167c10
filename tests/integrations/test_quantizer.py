"""A model from `from_pretrained` does what those of diffusers' other quantizers do."""

import copy
import json
import pickle

import diffusers
import pytest
import torch
import transformers

import dqc
from dqc.layers import quant_layers
from tests.support.mixtures import text_mixture
from tests.support.models import flux, run_flux, unet

pytestmark = pytest.mark.usefixtures("registered")
FLUX = diffusers.FluxTransformer2DModel
TOKENS = torch.arange(3, 12)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    flux(1, 1).save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


def quantized(folder, recipe="int8", **options):
    config = recipe if isinstance(recipe, dqc.DqcConfig) else dqc.DqcConfig(recipe)
    return FLUX.from_pretrained(folder, quantization_config=config, **options)


def test_the_config_and_the_count_are_there_from_a_recipe_and_from_a_checkpoint(folder, tmp_path):
    model, plain = quantized(folder, "nvfp4", dtype=torch.bfloat16), FLUX.from_pretrained(folder)
    model.save_pretrained(tmp_path)
    reloaded, entry = FLUX.from_pretrained(tmp_path), json.loads((tmp_path / "config.json").read_text())
    assert reloaded.config.quantization_config.to_dict() == entry["quantization_config"]
    assert json.loads(model.config.quantization_config.to_json_string())["recipe"] == {"method": "nvfp4"}
    for loaded in (model, reloaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert loaded.hf_quantizer.quantization_config.quant_method == "dqc"
        assert loaded.config._pre_quantization_dtype == torch.bfloat16
        assert loaded.num_parameters() == plain.num_parameters()
    assert model.num_parameters(only_trainable=True) < plain.num_parameters() / 2
    assert model.to(torch.float32).dtype == torch.float32

    as_dict = model.config.quantization_config.to_dict()
    assert quant_layers(FLUX.from_pretrained(folder, quantization_config=as_dict)).keys() == quant_layers(model).keys()
    with pytest.raises(dqc.DqcError, match="describes a checkpoint"):
        FLUX.from_pretrained(folder, quantization_config=reloaded.config.quantization_config)


def test_modules_to_not_convert_adds_to_ignore(folder):
    config = dqc.DqcConfig(method="int8", ignore="*.to_k", modules_to_not_convert=["to_q", "ff", "norm_q"])
    skipped = quant_layers(quantized(folder)).keys() - quant_layers(quantized(folder, config)).keys()
    assert {name.split(".0.", 1)[1] for name in skipped} == {"attn.to_q", "attn.to_k", "ff.net.0.proj", "ff.net.2"}
    with pytest.raises(dqc.DqcError, match=r"'to_qq'.*Did you mean 'to_q'"):
        quantized(folder, dqc.DqcConfig("int8", modules_to_not_convert="to_qq"))


def test_dequantize_gives_a_plain_model_with_the_weights_that_the_codes_stood_for(folder, tmp_path, caplog):
    model = quantized(folder, {"method": "mxfp4", "wide_steps": [0], "attention": "int8", "step_cache": 0.5})
    expected = run_flux(dqc.load(folder, {"method": "mxfp4", "activations": "none"}))
    assert model.dequantize() is model
    torch.testing.assert_close(run_flux(model), expected)
    assert not caplog.records
    model.save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert "quantization_config" not in FLUX.load_config(tmp_path)
    dqc.quantize(model, "int8")
    assert torch.equal(run_flux(model), run_flux(dqc.load(tmp_path, "int8")))


def test_dequantize_restores_convolutions(tmp_path):
    unet().save_pretrained(tmp_path)
    model = diffusers.UNet2DModel.from_pretrained(tmp_path, quantization_config=dqc.DqcConfig("int8"))
    name, layer = next(pair for pair in quant_layers(model).items() if isinstance(pair[1], torch.nn.Conv2d))
    expected = layer(x := torch.randn(1, layer.in_channels, 4, 4))
    model.dequantize()
    assert type(model.get_submodule(name)) is torch.nn.Conv2d
    torch.testing.assert_close(model.get_submodule(name)(x), expected)


def test_a_transformers_model_with_experts_does_all_that_too(tmp_path):
    (plain := text_mixture("qwen3_moe")).save_pretrained(tmp_path / "source")
    config = dqc.DqcConfig(method="int8", activations="none", modules_to_not_convert=["q_proj"])
    model = transformers.AutoModel.from_pretrained(tmp_path / "source", quantization_config=config, device_map="auto")
    assert model.config.quantization_config.to_dict() == config.to_dict()
    assert model.num_parameters() == plain.num_parameters()
    assert {name.rpartition(".")[2] for name in quant_layers(model)} & {"q_proj", "gate_up_proj"} == {"gate_up_proj"}
    expected = model(TOKENS)[0]
    model.dequantize().save_pretrained(tmp_path / "out")
    reloaded = transformers.AutoModel.from_pretrained(tmp_path / "out")
    assert not quant_layers(reloaded)
    torch.testing.assert_close(reloaded(TOKENS)[0], expected, atol=1e-4, rtol=1e-4)


def test_a_device_map_is_planned_with_the_quantized_sizes(folder, tmp_path):
    whole, plain = quantized(folder, device_map="cpu"), FLUX.from_pretrained(folder)
    assert whole.hf_device_map == {"": torch.device("cpu")}
    assert not hasattr(quantized(folder), "hf_device_map")
    roomy = {"cpu": plain.get_memory_footprint() - 1}
    assert dict(quantized(folder, device_map="auto", max_memory=roomy).hf_device_map) == {"": "cpu"}

    tight = {"device_map": "sequential", "max_memory": {"cpu": int(0.9 * whole.get_memory_footprint())}}
    with pytest.raises(dqc.DqcError, match="offload_folder"):
        quantized(folder, **tight)
    split = quantized(folder, offload_folder=tmp_path, **tight)
    assert set(split.hf_device_map.values()) == {"cpu", "disk"}
    assert any(layer.weight_codes.is_meta for layer in quant_layers(split).values())
    assert torch.equal(run_flux(split), run_flux(whole))
    with pytest.raises(dqc.DqcError, match="offloaded"):
        split.dequantize()
    with pytest.raises(dqc.DqcError, match="does not give any device"):
        quantized(folder, device_map={"transformer_blocks": "cpu"})
