"""The speed-ups in real ComfyUI, on dqc's layers and on ComfyUI's own."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import dqc
from dqc.errors import DqcError
from dqc.integrations.comfyui.steps import LINEAR_SAMPLERS, SamplerRun
from dqc.io.documents import yaml_text
from dqc.loading.file_to_file import quantize_files
from dqc.speedups import SPEEDUPS
from dqc.speedups.takeover import taken_attentions
from tests.support import comfyui
from tests.support.comfyui_nodes import (
    FAMILIES,
    load,
    load_stock,
    node,
    noise,
    sample,
    sample_with_diffusers,
    speed_up,
    write_original,
)
from tests.support.models import relative_error
from tests.support.newer_families import build

pytestmark = comfyui.needs_comfyui
FLUX = FAMILIES["flux"]
SERVED = [name.replace("unipc", "uni_pc") for name in (*LINEAR_SAMPLERS, "ddim")]


def calls_of(patcher):
    calls = []
    patcher.model.diffusion_model.img_in.register_forward_hook(lambda *_: calls.append(1))
    return calls


def gap_and_effect(patcher, name, recipe, models, **sampling):
    family = FAMILIES[name]
    expected = sample_with_diffusers(dqc.load(models / name, recipe), patcher, family, **sampling)
    exact = sample_with_diffusers(dqc.load(models / name), patcher, family, **sampling)
    return relative_error(sample(patcher, family, **sampling), expected), relative_error(expected, exact)


@pytest.mark.parametrize("guidance", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_step_cache_predicts_what_it_does_in_diffusers(name, guidance, models):
    patcher = speed_up(load_stock(f"{name}.safetensors"), "step_cache: 0.5")
    gap, effect = gap_and_effect(
        patcher, name, {"method": "none", "step_cache": 0.5}, models, steps=8, guidance=guidance
    )
    assert gap < 2e-5
    assert effect > 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_is_quantized_in_the_layers_that_the_recipe_names(name, models):
    recipe = {
        "method": "none",
        "attention": "fp8",
        "ignore": ["*.0.attn2" if name == "wan" else "transformer_blocks.0.*"],
    }
    gap, effect = gap_and_effect(
        speed_up(load_stock(f"{name}.safetensors"), yaml_text(recipe)), name, recipe, models, steps=1
    )
    assert gap < 0.1 * effect


@pytest.mark.parametrize(("name", "side"), [("flux", 128), ("wan", 92), ("qwen", 128)])
def test_sparse_attention_skips_what_it_does_in_diffusers(name, side, models):
    recipe = {"method": "none", "sparse_attention": {"share": 0.25, "exact_steps": 1}}
    patcher = speed_up(load_stock(f"{name}.safetensors"), yaml_text(recipe))
    gap, effect = gap_and_effect(patcher, name, recipe, models, steps=2, side=side, guidance=1)
    assert gap < 0.5 * effect  # A last bit can sort a token into another block.


@pytest.mark.parametrize("name", ["flux", "qwen", "h3"])
def test_sparse_attention_keeps_text_sound_and_references_exact(name, models, monkeypatch):
    seen = []

    def attend(query, key, value, mask, is_causal, scale, share, is_picture, *others):
        seen.append((query.shape[2], is_picture))
        return query.transpose(1, 2).clone()

    monkeypatch.setattr("dqc.speedups.sparse_calls.sparse_attention", attend)
    if name == "h3":
        write_original(build("MiniMax-H3"), models / "h3.safetensors")
        nested = import_module("comfy.nested_tensor").NestedTensor
        latent, before, after = nested([torch.zeros(1, 24, 2, 4, 6), torch.zeros(1, 32, 2, 3)]), 7 + 6, 0
        prompt = [[noise(1, 7, 64), {}]]
    else:
        frames = (1,) if name == "qwen" else ()
        latent, before, after = torch.zeros(1, 16, *frames, 5, 8), 7, 4
        extras = {"pooled_output": FLUX.pooled, "reference_latents": [noise(1, 16, *frames, 4, 3)]}
        prompt = [[noise(1, 7, FAMILIES[name].text_width), extras]]
    patcher = speed_up(load_stock(f"{name}.safetensors"), "sparse_attention: 0.25")
    with torch.inference_mode():
        node("KSampler")().sample(patcher, 0, 1, 1, "euler", "simple", prompt, prompt, {"samples": latent})
    expected = [False] * before + [True] * 12 + [False] * after
    assert [(tokens, is_picture.tolist()) for tokens, is_picture in seen] == [(len(expected), [expected])] * 2


def test_a_checkpoint_brings_its_speedups_and_a_clone_can_switch_them_off(models):
    recipe = dqc.Recipe.of({"method": "int8", "activations": "none", "attention": "int8", "step_cache": 0.5})
    quantize_files(models / "flux", recipe, models / "flux-fast")
    patcher = load("flux-fast")
    calls = calls_of(patcher)
    fast = sample(patcher, FLUX, steps=8, guidance=1)
    expected = sample_with_diffusers(dqc.load(models / "flux-fast"), patcher, FLUX, steps=8, guidance=1)
    assert len(calls) == 4
    assert relative_error(fast, expected) < 1e-3
    plain = sample(speed_up(patcher, "step_cache: none\nattention: none"), FLUX, steps=8, guidance=1)
    assert torch.equal(plain, sample(load("flux.safetensors", "int8", "activations: none"), FLUX, steps=8, guidance=1))
    assert torch.equal(sample(patcher, FLUX, steps=8, guidance=1), fast)
    assert load("flux-fast", recipe="step_cache: none").get_attachment("dqc").states.keys() == {"attention"}


def test_a_family_that_dqc_does_not_know_gets_speedups_too(models, monkeypatch):
    expected = sample(speed_up(load_stock("flux.safetensors"), "attention: int8\nstep_cache: 0.5"), FLUX)
    monkeypatch.setattr("dqc.integrations.comfyui.speedups.LAYOUTS", {})
    stock = load_stock("flux.safetensors")
    unknown = sample(speed_up(stock, "attention: int8\nstep_cache: 0.5"), FLUX)
    assert torch.equal(unknown, expected)
    for recipe in ("sparse_attention: 0.25", "attention: int8\nignore: [double_blocks.*]"):
        with pytest.raises(DqcError, match="cannot tell the attention layers"):
            speed_up(stock, recipe)


@pytest.mark.parametrize("sampler", SERVED)
def test_the_cache_serves_each_deterministic_sampler(sampler, models):
    stock = load_stock("flux.safetensors")
    calls = calls_of(stock)
    exact, every_call = sample(stock, FLUX, 16, sampler, guidance=1), len(calls)
    cached = sample(speed_up(stock, "step_cache: 0.5"), FLUX, 16, sampler, guidance=1)
    assert len(calls) - every_call <= every_call / 2 + 1
    assert relative_error(cached, exact) < 0.1


@pytest.mark.parametrize("sampler", SERVED)
def test_the_probed_weights_give_the_samplers_own_result(sampler, models):
    comfy, stock = comfyui.start(), load_stock("flux.safetensors")
    guider = comfy.samplers.CFGGuider(stock)
    guider.inner_model = stock.model
    sigmas = comfy.samplers.calculate_sigmas(stock.model.model_sampling, "simple", 7)[:-2]
    run = SamplerRun(comfy.samplers.sampler_object(sampler), guider, sigmas)
    outputs = torch.randn(len(run.weights.times), 1, 1, 1, 5)
    result = run._run(torch.zeros(1, 1, 1, 5), outputs.__getitem__).latents[-1]
    assert relative_error(torch.tensor(run.weights.weights[-1]).float() @ outputs.flatten(1), result.flatten()) < 1e-4
    assert run.weights.is_flow


@pytest.mark.parametrize("kind", ["EPS", "V_PREDICTION"])
def test_a_model_that_is_no_flow_has_sigmas_only_if_it_predicts_the_noise(kind, models):
    comfy = comfyui.start()
    model_sampling = type(kind, (comfy.model_sampling.ModelSamplingDiscrete, getattr(comfy.model_sampling, kind)), {})()
    guider = SimpleNamespace(inner_model=SimpleNamespace(model_sampling=model_sampling))
    probed = SamplerRun(comfy.samplers.sampler_object("euler"), guider, torch.tensor([8.0, 2, 1, 0])).weights
    assert not probed.is_flow
    if kind == "EPS":
        assert probed.sigmas.tolist() == [8, 2, 1]
        assert probed.weights[-1] == pytest.approx([-6, -1, -1])
    else:
        assert probed.sigmas is None


def test_every_other_sampler_is_refused_before_its_first_step(models):
    patcher = speed_up(load_stock("flux.safetensors"), "attention: int8\nstep_cache: 0.5")
    calls = calls_of(patcher)
    for sampler in set(comfyui.start().samplers.SAMPLER_NAMES) - set(SERVED):
        with pytest.raises(DqcError, match="step_cache cannot work with the sampler"):
            sample(patcher, FLUX, sampler=sampler)
    assert not calls
    assert not taken_attentions(patcher.model)


@pytest.mark.parametrize("key", ["easycache", "context_handler"])
def test_the_cache_is_refused_beside_what_changes_a_steps_calls(key, models):
    patcher = speed_up(load_stock("flux.safetensors"), "step_cache: 0.5")
    options = patcher.model_options
    (options["transformer_options"] if key == "easycache" else options)[key] = object()
    with pytest.raises(DqcError, match=r"EasyCache|context windows"):
        sample(patcher, FLUX)


def test_each_speedup_is_applied_or_refused(models, monkeypatch):
    stock, hosted = load_stock("flux.safetensors"), import_module("dqc.integrations.comfyui.speedups").HOSTED
    assert SPEEDUPS.keys() - hosted.keys() == {"fuse_convolutions", "step_cache"}
    for recipe in ("fuse_convolutions: true", "components: {vae: {method: none, fuse_convolutions: true}}"):
        with pytest.raises(DqcError, match=r"fuse_convolutions is for autoencoders|Remove vae"):
            speed_up(stock, recipe)
    with pytest.raises(DqcError, match="matches no layer"):
        speed_up(stock, "method: int8\nattention: int8\nignore: [double_blocks.*]")
    with pytest.raises(DqcError, match="names no speed-up"):
        speed_up(stock, "method: int8")
    monkeypatch.setattr(SPEEDUPS["step_cache"], "skips_steps", False)
    for start in (lambda text: speed_up(stock, text), lambda text: load("flux.safetensors", "int8", text)):
        with pytest.raises(DqcError, match="cannot apply step_cache"):
            start("step_cache: 0.5")


def test_comfyuis_compile_node_works_with_the_layers_and_the_speedups(models):
    patcher = load("flux.safetensors", "int8", "activations: none\nstep_cache: 0.5")
    expected, compiled = sample(patcher, FLUX, guidance=1), patcher.clone()
    import_module("comfy_api.torch_helpers").set_torch_compile_wrapper(compiled, backend="eager")
    assert relative_error(sample(compiled, FLUX, guidance=1), expected) < 2e-5


def test_a_model_that_takes_no_attention_override_is_told_of(models, monkeypatch, caplog):
    monkeypatch.setattr("dqc.integrations.comfyui.speedups.LAYOUTS", {})
    usual = comfyui.start().ldm.flux.math.optimized_attention
    monkeypatch.setattr(
        "comfy.ldm.flux.math.optimized_attention", lambda *args, transformer_options, **keys: usual(*args, **keys)
    )
    sample(speed_up(load_stock("flux.safetensors"), "attention: int8"), FLUX, steps=1)
    assert "Attention stayed exact" in caplog.text


def test_a_packed_layer_compiles_to_one_graph(models):
    layer, x = load("flux.safetensors", "int8").model.diffusion_model.double_blocks[0].img_attn.qkv, noise(2, 9, 128)
    with torch.inference_mode():
        assert relative_error(torch.compile(layer, fullgraph=True)(x), layer(x)) < 1e-3
