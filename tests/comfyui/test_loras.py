"""ComfyUI's own LoRA loader and low-VRAM mode, on dqc's layers."""

from importlib import import_module

import pytest
import torch

from dqc.errors import DqcError
from dqc.layers import weight_pieces
from tests.support import comfyui
from tests.support.comfyui_nodes import FAMILIES, add_lora, load, load_stock, noise, sample
from tests.support.loras import save
from tests.support.models import relative_error

pytestmark = comfyui.needs_comfyui
FLUX, QWEN = FAMILIES["flux"], FAMILIES["qwen"]
QKV = "diffusion_model.double_blocks.0.img_attn.qkv"
WEIGHT_ONLY = "activations: none"


def lora(stem, rows, columns):
    return {f"{stem}.lora_B.weight": 0.1 * noise(rows, 4), f"{stem}.lora_A.weight": 0.1 * noise(4, columns)}


KINDS = {
    "plain": lora(QKV, 384, 128) | {f"{QKV}.alpha": torch.tensor(2.0), f"{QKV}.diff_b": 0.1 * noise(384)},
    "diffusers' parts": lora("transformer.transformer_blocks.0.attn.to_v", 128, 128)
    | lora("transformer.single_transformer_blocks.0.proj_mlp", 512, 128)
    | lora("transformer.x_embedder", 128, 64),
    "dora": lora(QKV, 384, 128) | {f"{QKV}.dora_scale": 1 + 0.1 * noise(384, 1)},
    "lokr": {f"{QKV}.lokr_w1": 0.3 * noise(4, 4), f"{QKV}.lokr_w2": 0.3 * noise(96, 32)},
    "difference": {f"{QKV}.diff": 0.05 * noise(384, 128)},
}


def dequantized(patcher, name):
    """ComfyUI's own model, with the weights that the codes stand for."""
    stock = load_stock(name)
    with torch.inference_mode():
        for key, layer in patcher.model.packed_layers.items():
            stock.model.get_parameter(key).copy_(layer.packing.dense(layer.storage))
    return stock


@pytest.fixture
def little_vram(models, monkeypatch):
    """ComfyUI never offloads from a CPU, so its loader is told of the room that a small card would have."""
    comfyui.start().model_management.unload_all_models()
    loaded = comfyui.start().model_management.LoadedModel
    load_model = loaded.model_load
    monkeypatch.setattr(loaded, "model_load", lambda model, _, **options: load_model(model, 400_000, **options))


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lora_does_what_it_does_to_comfyuis_own_layers(kind, is_offloaded, models, request):
    file = save(models / "lora.safetensors", KINDS[kind]).name
    patcher = load("flux.safetensors", "int8", WEIGHT_ONLY)
    before = sample(patcher, FLUX)
    expected = sample(add_lora(add_lora(dequantized(patcher, "flux.safetensors"), file, 0.7), file, -0.2), FLUX)
    if is_offloaded:
        request.getfixturevalue("little_vram")
    patched = sample(add_lora(add_lora(patcher, file, 0.7), file, -0.2), FLUX)
    offloaded = [layer.comfy_cast_weights for layer in patcher.model.packed_layers.values()]
    assert any(offloaded) == is_offloaded
    assert relative_error(patched - before, expected - before) < 2e-3
    assert torch.equal(sample(patcher, FLUX), before)


def test_a_weak_lora_keeps_its_effect_and_costs_no_trellis_search(models, monkeypatch):
    file = save(models / "weak.safetensors", lora(QKV, 384, 128)).name
    patcher = load("flux.safetensors", "w4a8", WEIGHT_ONLY)
    before, stock = sample(patcher, FLUX), dequantized(patcher, "flux.safetensors")
    expected = sample(add_lora(stock, file, 0.02), FLUX) - sample(stock, FLUX)
    monkeypatch.setattr(weight_pieces, "_quantize", lambda *_: pytest.fail("a weight was quantized again"))
    gap = relative_error(sample(add_lora(patcher, file, 0.02), FLUX) - before, expected)
    assert gap < 0.02


def test_a_lora_survives_a_partial_unload(models):
    patcher = add_lora(load("flux.safetensors", "int8"), save(models / "part.safetensors", KINDS["plain"]).name)
    expected = sample(patcher, FLUX)
    with torch.inference_mode():
        patcher.partially_unload(patcher.offload_device, patcher.model_size())
    assert patcher.model.packed_layers[f"{QKV}.weight"].weight_function
    assert patcher.model_size() == patcher.parent.model_size() + 4 * (384 + 128) * 4
    assert torch.equal(sample(patcher, FLUX), expected)


def test_the_bypass_loader_works_too(models):
    patcher, tensors = load("flux.safetensors", "int8", WEIGHT_ONLY), lora(QKV, 384, 128)
    expected = sample(add_lora(patcher, save(models / "bypass.safetensors", tensors).name), FLUX)
    bypassed, _ = comfyui.start().sd.load_bypass_lora_for_models(patcher, None, tensors, 1.0, 0)
    assert relative_error(sample(bypassed, FLUX), expected) < 1e-5


def test_a_folded_layer_takes_a_lora_and_refuses_what_would_be_wrong(models):
    patcher, stem = load("qwen.safetensors", "int8", WEIGHT_ONLY), "diffusion_model.transformer_blocks.0.img_mod.1"
    assert patcher.model.packed_layers[f"{stem}.weight"].packing.is_folded
    file = save(models / "modulation.safetensors", lora(stem, 1536, 256)).name
    expected = sample(add_lora(dequantized(patcher, "qwen.safetensors"), file), QWEN)
    assert relative_error(sample(add_lora(patcher, file), QWEN), expected) < 2e-5

    save(models / "dora.safetensors", lora(stem, 1536, 256) | {f"{stem}.dora_scale": torch.ones(1536, 1)})
    with pytest.raises(DqcError, match="DoRA"):
        sample(add_lora(patcher, "dora.safetensors"), QWEN)
    save(models / "time.safetensors", lora("diffusion_model.time_text_embed.timestep_embedder.linear_2", 256, 256))
    with pytest.raises(DqcError, match="changed the time embedder"):
        sample(add_lora(patcher, "time.safetensors", 3.0), QWEN)
    assert relative_error(sample(add_lora(patcher, file), QWEN), expected) < 2e-5


def test_a_lora_that_cannot_be_applied_is_refused(models):
    patcher = load("flux.safetensors", "int8")
    before = sample(patcher, FLUX)
    with pytest.raises(DqcError, match="made for another model"):
        sample(add_lora(patcher, save(models / "other.safetensors", lora(QKV, 768, 256)).name), FLUX)
    with pytest.raises(DqcError, match="Use Load LoRA"):
        import_module("comfy.hooks").load_hook_lora_for_models(patcher, None, lora(QKV, 384, 128), 1.0, 0)
    assert torch.equal(sample(patcher, FLUX), before)
