"""State dicts and pickles of quantized models, and the code that reads them."""

import copy
import io
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

import dqc
from dqc.layers import quant_layers
from tests.support.families import FAMILIES
from tests.support.mixtures import EXPERTS, nucleus
from tests.support.models import flux, relative_error, run_flux

# Written by the first release.
RELEASED = Path(__file__).parents[1] / "fixtures" / "torch-files-1"


def small(recipe, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 8))
    model[0].weight.normal_()
    dqc.quantize(model, recipe)
    return model


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(state):
    return load(save(state))


def last_as(setting):
    return {"method": "int8", "overrides": {"2": setting}}


def assert_refused_and_unchanged(model, state, message):
    before = copy.deepcopy(model.state_dict())
    for options in ({}, {"strict": False}, {"assign": True}):
        with pytest.raises(dqc.DqcError, match=message):
            model.load_state_dict(state, **options)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("route", [lambda state: state, through_torch, through_safetensors])
@pytest.mark.parametrize("other", ["fp8", "mxfp8", "mxfp4", "nvfp4", "none"])
def test_another_methods_weights_are_refused_before_anything_changes(other, route):
    assert_refused_and_unchanged(small("int8"), route(small(last_as(other), 1).state_dict()), "2")


@pytest.mark.parametrize("route", [through_torch, through_safetensors])
@pytest.mark.parametrize(("method", "unusual"), [("int8", False), ("int8", 4), ("fp8", True)])
def test_another_rotation_is_refused_either_way_and_the_same_one_loads(method, unusual, route):
    usual, other = method, {"method": method, "rotation": unusual}
    for source, target in ((usual, other), (other, usual)):
        assert_refused_and_unchanged(small(target), route(small(source, 1).state_dict()), "rotated.* there, and")
    source, target = small(other, 1), small(other)
    target.load_state_dict(route(source.state_dict()))
    assert torch.equal(target[2].weight, source[2].weight)
    dense = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 8))
    dense.load_state_dict(source.state_dict())
    assert torch.equal(dense[2].weight, source[2].weight)


def test_a_cast_a_missing_scale_and_a_layer_that_is_unquantized_here_are_refused():
    state = small("int8", 1).state_dict()
    assert_refused_and_unchanged(small("int8"), {name: t.bfloat16() for name, t in state.items()}, "torch.bfloat16")
    assert_refused_and_unchanged(small("int8"), {k: t for k, t in state.items() if k != "2.weight_scale"}, "needs")
    assert_refused_and_unchanged(small(last_as("none")), through_torch(state), "quantized there")


@pytest.mark.parametrize("route", [lambda state: state, through_torch, through_safetensors])
def test_its_own_state_loads_whole_in_parts_and_into_a_weight_only_model(route):
    source, model = small("mxfp4", 1), small({"method": "mxfp4", "activations": "none"})
    model[2].load_state_dict(route(source[2].state_dict()))
    assert torch.equal(model[2].weight, source[2].weight)
    model.load_state_dict({"1.bias": source[1].bias}, strict=False)
    model.load_state_dict(route(source.state_dict()))
    assert torch.equal(model[1].weight, source[1].weight)


@pytest.mark.parametrize("method", ["fp8", "int8", "mxfp4", "nvfp4"])
def test_the_first_releases_state_dicts_compute_what_they_did(method):
    outputs, model = load_file(RELEASED / "outputs.safetensors"), nn.Sequential(nn.Conv2d(4, 4, 1), nn.Linear(32, 8))
    dqc.quantize(model, method)
    model.load_state_dict(torch.load(RELEASED / f"{method}.state.pt"))
    assert relative_error(model(outputs["input"]), outputs[method]) < 1e-4


def test_a_pickled_model_runs_and_still_guards_its_state():
    model = flux(1, 1)
    dqc.quantize(model, "fp8")
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(run_flux(loaded), run_flux(model))
    assert_refused_and_unchanged(loaded, flux(1, 1).state_dict(), "update_weights")


def sd3_controlnet(model):
    return diffusers.SD3ControlNetModel.from_transformer(model, 2, num_extra_conditioning_channels=0)


BUILDERS = {
    "FLUX.1": lambda model: diffusers.FluxControlNetModel.from_transformer(model, 1, 1, 16, 2),
    "Qwen-Image": lambda model: diffusers.QwenImageControlNetModel.from_transformer(model, 1, 16, 2),
    "SD3": sd3_controlnet,
    "SD 1.5": diffusers.ControlNetModel.from_unet,
    "SD 1.5 motion": diffusers.UNetMotionModel.from_unet2d,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_model_built_from_a_quantized_one_gets_its_dequantized_weights(name, tmp_path):
    source = FAMILIES["SD 1.5" if name.startswith("SD 1.5") else name].build()
    dqc.quantize(source, {"method": "int8", "include": "*"})
    made = BUILDERS[name](source)
    weights = dict(made.named_parameters())
    shared = {f"{own}.weight": layer for own, layer in quant_layers(source).items() if "block" in own}
    assert len(shared.keys() & weights.keys()) > 10
    for own in shared.keys() & weights.keys():
        assert torch.equal(weights[own], shared[own].dequantize()), own
    made.save_pretrained(tmp_path / "out")  # Its config is a copy of the quantized model's.
    assert not quant_layers(type(made).from_pretrained(tmp_path / "out"))


def test_an_unquantized_twin_gets_the_experts_too():
    source, twin = nucleus(), nucleus()
    dqc.quantize(source, "mxfp4")
    twin.load_state_dict(source.state_dict())
    assert torch.equal(twin.get_submodule(EXPERTS).down_proj, source.get_submodule(EXPERTS).down_proj.dequantize())


def test_code_that_casts_to_the_first_parameters_dtype_runs():
    wan = FAMILIES["Wan 2.1"]
    model = wan.build()
    expected = wan.run(model)
    dqc.quantize(model, {"method": "int8", "include": ["*", "condition_embedder.time_embedder.linear_1"]})
    assert relative_error(wan.run(model), expected) < 0.05
