"""The real library reads what dqc writes, and dqc reads what it writes."""

import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

import dqc
from dqc.layers import quant_layers
from tests.support.exports import EXPORTS, export
from tests.support.models import relative_error, toy

WEIGHTS = "diffusion_pytorch_model.safetensors"


def assert_same_weights(theirs, ours):
    assert len(quant_layers(ours)) > 3
    for name, layer in quant_layers(ours).items():
        assert relative_error(theirs.get_submodule(name).weight, layer.dequantize(torch.float32)) < 0.005, (
            name
        )  # BF16's rounding.


@pytest.mark.parametrize("case", [case for case in EXPORTS if case.startswith("compressed")])
def test_its_decompressor_gives_dqcs_weights(case, tmp_path):
    export(case, tmp_path / "out")
    folder, model = tmp_path / "out" / "transformer", toy().transformer
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    apply_quantization_config(model, config)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    stored = load_file(folder / WEIGHTS)
    assert {name: t.shape for name, t in model.state_dict().items()} == {name: t.shape for name, t in stored.items()}
    model.requires_grad_(False).load_state_dict(stored, assign=True)
    compressor.decompress_model(model)
    assert_same_weights(model, dqc.load(folder))


@pytest.mark.parametrize("preset", ["W8A8", "FP8_DYNAMIC", "MXFP4", "NVFP4"])
def test_dqc_opens_what_it_compresses(preset, tmp_path):
    model, scheme = toy().transformer, preset_name_to_scheme(preset, ["re:.*blocks.*(to_[qkv]|proj_mlp|proj_out)$"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        groups = layer.weight.view(len(layer.weight), -1, scheme.weights.group_size or layer.in_features)
        outer = generate_gparam(groups.min(), groups.max()) if preset == "NVFP4" else None
        layer.weight_scale.copy_(calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, outer)[0])
        if outer is not None:
            layer.weight_global_scale.copy_(outer)
            layer.input_global_scale.fill_(100)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_config(tmp_path)
    compressor.update_config(tmp_path)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, tmp_path / WEIGHTS)
    compressor.decompress_model(model)
    assert_same_weights(model, ours := dqc.load(tmp_path))
    name = "single_transformer_blocks.0.proj_mlp"
    assert relative_error(ours.get_submodule(name).weight, toy().transformer.get_submodule(name).weight) < 0.15
