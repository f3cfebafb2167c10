"""`int8` and `fuse_convolutions` on diffusers' own autoencoders."""

import copy
import itertools
import pickle

import diffusers
import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from torch.nn import functional as F

import dqc
from dqc.backends import convolution
from dqc.layers import quant_layers
from dqc.loading.dequantize import dequantize_in_place
from tests.support.models import paint, relative_error, toy, unet

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
ONLY_FUSED = {"method": "none", "fuse_convolutions": True}
VIDEO = {"base_dim": 16, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
PICTURE = {"block_out_channels": (16, 32), "norm_num_groups": 4, "sample_size": 8}
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
AUTOENCODERS = {
    "KL": ("AutoencoderKL", PICTURE | BLOCKS, (2, 4, 7, 6)),
    "Wan": ("AutoencoderKLWan", VIDEO, (1, 4, 4, 3, 4)),
    "Qwen-Image": ("AutoencoderKLQwenImage", VIDEO, (2, 4, 1, 3, 4)),
}
# Random weights lose more than trained ones.
INT8_ERROR = 0.05


def autoencoder(name, recipe=None):
    """With its latents. Norms start as the identity, which would hide a missing gain."""
    class_name, config, shape = AUTOENCODERS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, class_name)(**config).eval()
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.add_(torch.randn_like(parameter) / 4)
    if recipe:
        dqc.quantize(model, recipe)
    return model, torch.randn(shape)


def decoded(model, latents):
    return model.decode(latents).sample


@pytest.fixture
def calls(monkeypatch):
    """The operands of each W8A8 convolution."""
    seen, convolve = [], convolution.convolve
    monkeypatch.setattr(convolution, "convolve", lambda operands, pin: seen.append(operands) or convolve(operands, pin))
    return seen


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_the_rewrites_alone_change_no_value(name):
    model, latents = autoencoder(name)
    expected = decoded(model, latents)
    moments = model.encode(expected).latent_dist.parameters
    plan = dqc.quantize(model, ONLY_FUSED)
    assert plan.speedups["fuse_convolutions"] == {"": True}
    assert relative_error(decoded(model, latents), expected) < 1e-5
    assert decoded(model, latents).is_contiguous()
    assert relative_error(model.encode(expected).latent_dist.parameters, moments) < 1e-5
    dqc.quantize(model, {"method": "none", "fuse_convolutions": False})
    assert torch.equal(decoded(model, latents), expected)


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_int8_decodes_and_encodes_with_norms_and_upsampling_inside_its_kernels(name, calls):
    original, latents = autoencoder(name)
    model, expected = autoencoder(name, "int8")[0], decoded(original, latents)
    assert 0 < relative_error(decoded(model, latents), expected) < INT8_ERROR
    assert {call.geometry.zoom for call in calls} == {1, 2}
    assert all(call.norm for call in calls if call.geometry.taps[1:] == (3, 3))
    moments = [vae.encode(expected).latent_dist.parameters for vae in (model, original)]
    assert 0 < relative_error(*moments) < INT8_ERROR


@pytest.mark.parametrize("name", ["KL", "Wan"])
def test_a_fused_block_gives_what_its_separate_layers_do_and_a_hook_brings_those_back(name, calls):
    block = autoencoder(name, "int8")[0].decoder.mid_block.resnets[0]
    chunks = torch.randn(1, 32, 6, 5, 4).split([1, 1, 4], 2)

    def run():
        if name == "KL":
            return block(chunks[-1][0].movedim(1, 0), None)
        cache = [None, None]
        return torch.cat([block(chunk, cache, [0]) for chunk in chunks], 2)

    fused = run()
    assert all(call.norm for call in calls)
    calls.clear()
    block.norm2.register_forward_hook(lambda *unused: None)
    assert relative_error(fused, run()) < 2e-4
    assert {call.norm for call in calls} == {None}


@pytest.mark.parametrize("name", ["KL", pytest.param("Wan", marks=pytest.mark.sweep)])
def test_tiling_slicing_and_upcasting(name):
    original, latents = autoencoder(name)
    model = autoencoder(name, "int8")[0]
    for vae in (original, model):
        vae.enable_slicing()
        vae.enable_tiling(*() if name == "KL" else (8, 8, 8, 8))
    assert relative_error(decoded(model, latents), decoded(original, latents)) < INT8_ERROR
    assert decoded(model.half(), latents.half()).dtype == torch.float16
    assert relative_error(decoded(model.to(torch.float32), latents), decoded(original, latents)) < INT8_ERROR


@pytest.mark.parametrize("offload", ["sequential", "leaf_level"])
def test_offloaded_layers_still_run_in_int8(offload, calls):
    model, latents = autoencoder("KL", "int8")
    expected, count = decoded(model, latents), len(calls)
    if offload == "sequential":
        cpu_offload(model, CPU)
    else:
        apply_group_offloading(model, CPU, offload_type=offload)
    assert relative_error(decoded(model, latents), expected) < INT8_ERROR
    assert len(calls) == 2 * count


@pytest.mark.parametrize("recipe", ["int8", ONLY_FUSED])
@pytest.mark.parametrize("attribute", ["padding_mode", "_conv_forward"])
def test_padding_that_is_made_circular_after_loading_is_honoured(recipe, attribute):
    def wrapping_around(x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight, bias)

    (model, latents), original = autoencoder("KL", recipe), autoencoder("KL")[0]
    for layer in (*model.decoder.modules(), *original.decoder.modules()):
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
            setattr(layer, attribute, "circular" if attribute == "padding_mode" else wrapping_around)
    assert relative_error(decoded(model, latents), decoded(original, latents)) < INT8_ERROR


def test_gradients_and_adapters_pass_through_fused_blocks():
    models, latents = (autoencoder("KL", "int8")[0], autoencoder("KL")[0]), autoencoder("KL")[1].requires_grad_()
    with torch.enable_grad():
        gradients = [torch.autograd.grad(decoded(model, latents).square().sum(), latents)[0] for model in models]
    assert relative_error(*gradients) < 2 * INT8_ERROR
    plain = decoded(models[1], latents)
    for model in models:
        torch.manual_seed(1)
        model.add_adapter(peft.LoraConfig(target_modules=["conv1", "conv"], init_lora_weights=False))
    assert relative_error(decoded(models[1], latents), plain) > 2 * INT8_ERROR
    assert relative_error(*(decoded(model, latents) for model in models)) < INT8_ERROR


@pytest.mark.parametrize(("name", "recipe"), [("KL", "int8"), ("KL", ONLY_FUSED), ("Wan", "int8")])
def test_streaming_saving_and_copying_give_the_same_picture(name, recipe, tmp_path):
    original, latents = autoencoder(name)
    original.save_pretrained(tmp_path / "original")
    model = autoencoder(name, recipe)[0]
    dqc.save(model, tmp_path / "saved")
    twins = [dqc.load(tmp_path / "original", recipe), dqc.load(tmp_path / "saved"), copy.deepcopy(model)]
    twins[-1].decoder = pickle.loads(pickle.dumps(model.decoder))
    assert all(torch.equal(decoded(twin, latents), decoded(model, latents)) for twin in twins)


def test_new_weights_get_the_codes_of_a_fresh_load():
    model, latents = autoencoder("KL", "int8")
    newer = autoencoder("KL")[0]
    for parameter in newer.parameters():
        parameter.mul_(torch.rand_like(parameter))
    dqc.update_weights(model, newer.state_dict())
    dqc.quantize(newer, "int8")
    assert torch.equal(decoded(model, latents), decoded(newer, latents))


def test_dequantizing_gives_the_models_own_classes_back():
    (model, latents), original = autoencoder("Qwen-Image", "int8"), autoencoder("Qwen-Image")[0]
    dequantize_in_place(model)
    for module, expected in zip(model.decoder.modules(), original.decoder.modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(expected), vars(expected).keys())
    assert relative_error(decoded(model, latents), decoded(original, latents)) < INT8_ERROR


def test_a_small_wan_vae_comes_to_under_60_percent():
    with torch.device("meta"):
        shape = diffusers.AutoencoderKLWan(base_dim=16, num_res_blocks=1)
    model = shape.to_empty(device="cpu").bfloat16()
    for parameter in model.parameters():
        parameter.fill_(1)
    plan = dqc.quantize(model, "int8", backend="reference")
    assert plan.bytes < 0.6 * plan.source_bytes


def test_a_unet_is_weight_only_but_for_layers_that_an_override_names():
    overrides = {"mid_block.resnets.0.conv1": {"method": "int8", "activations": "int8"}, "*conv2": "int8"}
    model = unet()
    dqc.quantize(model, {"method": "int8", "activations": "int8", "overrides": overrides})
    assert [name for name, layer in quant_layers(model).items() if layer.spec.layout != "dense"] == [
        next(iter(overrides))
    ]
    with pytest.raises(dqc.DqcError, match="is for autoencoders"):
        dqc.quantize(unet(), ONLY_FUSED)


def test_a_pipelines_vae_follows_its_own_recipe():
    pipe = toy({"method": "none", "components": {"vae": "int8"}}, dtype="float32")
    assert dqc.plan_of(pipe).speedups["fuse_convolutions"] == {"vae": True}
    assert 0 < relative_error(paint(pipe), paint(toy(dtype="float32"))) < 0.01


@pytest.mark.parametrize("vae", ["int8", pytest.param(ONLY_FUSED, marks=pytest.mark.sweep)])
def test_after_a_warm_up_the_decoder_compiles_nothing_at_the_warmed_sizes(vae):
    pipe = toy({"method": "none", "components": {"vae": vae}}, dtype="float32")
    del pipe.transformer.transformer_blocks[:], pipe.transformer.single_transformer_blocks[:]
    stats, sizes = dqc.compile_blocks(pipe, backend="eager"), [{"height": 32, "width": 32}, {"height": 16, "width": 48}]
    dqc.warm_up(pipe, sizes, max_sequence_length=16)
    graphs, stats.forbid_recompiles = stats.graphs, True
    for size, batch in itertools.product(sizes, (1, 2, 3)):
        assert len(paint(pipe, ["a"] * batch, 1, **size)) == batch
    assert stats.graphs == graphs > 0


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ["KL", "Wan"])
def test_compiled_blocks_serve_another_size_without_compiling_again(name, backend):
    model, latents = autoencoder(name, "int8")
    larger = torch.cat([latents, latents], -1)
    expected = decoded(model, larger)
    stats = dqc.compile_blocks(model, backend=backend, fullgraph=True)
    decoded(model, latents)
    stats.forbid_recompiles = True
    assert stats.graphs > 0
    assert relative_error(decoded(model, larger), expected) < INT8_ERROR
