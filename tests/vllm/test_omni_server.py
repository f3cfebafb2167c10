"""The real `vllm serve --omni`, asked for pictures over HTTP."""

import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio as psnr

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support.manual import ROOT
from tests.support.omni_server import served

EAGER = "--enforce-eager"
# Above this, nothing was quantized.
SAME = 70


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("lora"), torch.Generator().manual_seed(0)
    tensors = {
        f"base_model.model.transformer.single_transformer_blocks.{block}.proj_mlp.lora_{side}.weight": 0.15
        * torch.randn(shape, generator=generator)
        for block in range(4)
        for side, shape in (("A", (8, 128)), ("B", (512, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["proj_mlp"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"name": "style", "path": str(folder), "scale": 1.0}


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory, lora):
    with served(tmp_path_factory.mktemp("unquantized"), TOY_FLUX, EAGER) as server:
        return SimpleNamespace(plain=server.picture(), styled=server.picture(lora=lora))


def checkpoint(folder, **recipe):
    quantize_files(TOY_FLUX, dqc.Recipe.of(recipe), folder / "checkpoint")
    return folder / "checkpoint"


def drawn_by_diffusers(model):
    """The picture that `Server.picture` asks for."""
    pipeline, generator = dqc.load(model, dtype=torch.bfloat16), torch.Generator().manual_seed(0)
    (image,) = pipeline(TOY_PROMPTS[0], height=64, width=64, num_inference_steps=4, generator=generator).images
    return np.asarray(image)


def test_the_manuals_command_with_omnis_compile_and_a_lora_for_one_request(tmp_path, unquantized, lora):
    command = re.search(r"(?m)^vllm serve \S+ --omni (--diffusion-quant.*)", (ROOT / "docs/vllm.md").read_text())
    with served(tmp_path, TOY_FLUX, *shlex.split(command[1])) as server:
        plain, styled, again = server.picture(), server.picture(lora=lora), server.picture()
    assert "Regional compilation applied" in server.log.read_text()
    assert psnr(unquantized.plain, unquantized.styled) < 35
    for expected, actual in ((unquantized.plain, plain), (unquantized.styled, styled), (unquantized.plain, again)):
        assert 45 < psnr(expected, actual) < SAME


@pytest.mark.sweep
def test_a_checkpoint_with_quantized_text_encoders(tmp_path, unquantized):
    encoders = {"text_encoder": "int8", "text_encoder_2": "int8"}
    with served(tmp_path, checkpoint(tmp_path, method="mxfp4", components=encoders), EAGER) as server:
        assert 30 < psnr(unquantized.plain, server.picture()) < 45
    assert "of the text_encoder_2 unquantized" in server.log.read_text()


def test_a_trellis_checkpoint_with_quantized_attention_on_two_workers_draws_what_diffusers_does(tmp_path, unquantized):
    # These layers of the toy are one trellis ring wide, which two ranks cannot share.
    narrow = {glob: {"method": "int8", "rotation": 64} for glob in ("*.to_out.0", "*.to_add_out")}
    encoders = {name: {"method": "int8", "activations": "none"} for name in ("text_encoder", "text_encoder_2")}
    model = checkpoint(tmp_path, method="w4a8", attention="int8", rotation=64, overrides=narrow, components=encoders)
    with served(tmp_path, model, EAGER, "--tensor-parallel-size", 2) as server:
        picture = server.picture()
    assert "of the text_encoder_2 unquantized" in server.log.read_text()
    # BF16 rounding alone leaves about 54 dB, and the quantization about 38.
    assert psnr(drawn_by_diffusers(model), picture) > 48
    assert 35 < psnr(unquantized.plain, picture) < 45
