"""Which layers see only the time. The oracle for real models is what their layers get when they run."""

import diffusers
import pytest
import torch
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from torch import nn
from torch.nn import functional as F

from dqc.models.classes import build_on_meta
from dqc.rewrites.fold.time_flow import time_only_layers
from tests.support.families import FAMILIES, UNET
from tests.support.folding import FOLDING
from tests.support.tiers import slow_but

EVERY = FAMILIES | FOLDING


def inputs_of_layers(family, model, seed):
    seen = {}
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs[0]}))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    torch.manual_seed(seed)
    with torch.no_grad():
        model(**family.inputs())
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("name", slow_but(["FLUX.1", "Qwen-Image", "MiniMax-H3", "SD 1.5", "SDXL"], EVERY))
def test_the_layers_found_get_the_same_inputs_whatever_the_prompt_and_the_latents(name):
    model = EVERY[name].build()
    found = time_only_layers(model).keys()
    first, second = (inputs_of_layers(EVERY[name], model, seed) for seed in range(2))
    constant = {layer for layer in first if torch.equal(first[layer], second[layer])}
    assert found <= constant
    if name in (*FOLDING, "SD 1.5"):
        assert found == {layer for layer in constant if "embed" not in layer}
        assert len(found) > 2


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("QwenImageTransformer2DModel", FOLDING["Qwen-Image"].small | {"use_additional_t_cond": True}),
        ("HunyuanVideo15Transformer3DModel", FOLDING["HunyuanVideo 1.5"].small | {"use_meanflow": True}),
        ("UNet2DConditionModel", UNET | {"num_class_embeds": 3}),
        ("UNet2DConditionModel", UNET | {"time_cond_proj_dim": 8}),
    ],
    ids=["a flag", "a second time", "a class", "guidance"],
)
def test_a_second_condition_rules_every_layer_out(class_name, config):
    assert not time_only_layers(build_on_meta(getattr(diffusers, class_name), config))


@pytest.mark.parametrize(("name", "last"), [("MiniMax-H3", 1), ("Qwen-Image", 1), ("HunyuanVideo 1.5", 1000)])
def test_the_range_is_in_the_sinusoids_own_units(name, last):
    model = build_on_meta(FOLDING[name].model_class, FOLDING[name].small)
    assert {curve.last_timestep for curve in time_only_layers(model).values()} == {last}


def plain(self, x, timestep):
    return x * self.mod(F.silu(self.embedder(self.waves(timestep))))


def for_each_token(self, x, timestep):
    embedding = self.embedder(self.waves(timestep.flatten())).unflatten(0, timestep.shape)
    for _ in range(x.shape[0]):
        x = x * self.mod(embedding.to(x.dtype))
    return x


def with_an_optional_condition(self, x, timestep, condition=None):
    embedding = self.embedder(self.waves(timestep))
    if condition is not None:
        embedding = embedding + condition
    return self.mod(embedding)


def called_twice(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep))) + self.mod(x)


def changed_in_a_later_round(self, x, timestep):
    embedding = self.embedder(self.waves(timestep))
    for row in x:
        result = self.mod(embedding)
        embedding = embedding + row
    return result


def changed_before_a_break(self, x, timestep):
    embedding = self.embedder(self.waves(timestep))
    for number in range(2):
        if x.sum() > number:
            embedding = x
            break
    return self.mod(embedding)


def add_in_place(embedding, x):
    embedding += x


def changed_by_a_callee(self, x, timestep):
    embedding = self.embedder(self.waves(timestep))
    add_in_place(embedding, x)
    return self.mod(embedding)


def changed_through_a_view(self, x, timestep):
    embedding = self.embedder(self.waves(timestep))
    embedding[0].copy_(x)
    return self.mod(embedding)


def called_from_a_list(self, x, timestep):
    layers = [self.mod]
    return self.mod(self.embedder(self.waves(timestep))) + layers[0](x)


def called_by_torch(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep))) + torch.utils.checkpoint.checkpoint(self.mod, x)


def called_in_a_lambda(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep))) + sum(map(lambda row: self.mod(row), x))  # noqa: C417


def switched_by_an_earlier_call(self, x, timestep):
    result = self.mod(x if self.has_run else self.embedder(self.waves(timestep)))
    self.has_run = True
    return result


def with_a_shared_sinusoid(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep))) + self.waves(x)


def with_an_unknown_range(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep * 30)))


def with_shuffled_columns(self, x, timestep):
    return self.mod(self.embedder(self.waves(timestep))[:, x])


def model_with(forward):
    model = type("Model", (nn.Module,), {"forward": forward, "has_run": False})()
    model.waves, model.embedder, model.mod = Timesteps(8, True, 0), TimestepEmbedding(8, 8), nn.Linear(8, 8)
    return model


@pytest.mark.parametrize("forward", [plain, for_each_token])
def test_sound_code_is_followed(forward):
    assert list(time_only_layers(model_with(forward))) == ["mod"]


@pytest.mark.parametrize(
    "forward",
    [
        *(with_an_optional_condition, called_twice, changed_in_a_later_round, changed_before_a_break),
        *(changed_by_a_callee, changed_through_a_view, called_from_a_list, called_by_torch, called_in_a_lambda),
        *(switched_by_an_earlier_call, with_a_shared_sinusoid, with_an_unknown_range, with_shuffled_columns),
    ],
)
def test_any_other_way_to_the_layer_rules_it_out(forward):
    assert not time_only_layers(model_with(forward))


def test_so_does_a_hook():
    model = model_with(plain)
    model.embedder.register_forward_hook(lambda module, inputs, output: output + 1)
    assert not time_only_layers(model)
