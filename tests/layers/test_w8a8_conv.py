"""Convolutions that quantize their activations too."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dqc
from dqc.quant_methods.convolution import matrix_of_weight, weight_of_matrix
from dqc.quant_methods.rotation import rotate
from tests.support.models import quantized, relative_error

W8A8 = {"method": "none", "overrides": {"0": {"method": "int8", "activations": "int8"}}}


class Causal(nn.Conv3d):
    def forward(self, x, frames=2):
        return super().forward(F.pad(x, (0, 0, 0, 0, frames, 0)))


class Functional(nn.Conv3d):
    def forward(self, x):
        return F.conv3d(F.pad(x, (0, 0, 0, 0, 2, 0)), self.weight, self.bias, stride=self.stride, padding=0)


LAYERS = {
    "1×1": partial(nn.Conv2d, kernel_size=1, bias=False),
    "strided": partial(nn.Conv2d, kernel_size=3, stride=2, padding=1),
    "same": partial(nn.Conv2d, kernel_size=(2, 5), dilation=(1, 2), padding="same"),
    "reflected": partial(nn.Conv2d, kernel_size=3, padding=(1, 2), padding_mode="reflect"),
    "video": partial(nn.Conv3d, kernel_size=(3, 1, 2), stride=(2, 1, 1), padding=(1, 0, 1)),
    "causal": partial(Causal, kernel_size=3),
    "functional": partial(Functional, kernel_size=3),
}


def pair(name="strided"):
    dense = LAYERS[name](16, 6)
    x = torch.randn(2, 16, *(4, 7, 9)[-len(dense.kernel_size) :])
    return dense, quantized(copy.deepcopy(dense), W8A8), x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_the_dense_layer_with_rounded_weights_and_rounded_pixels(name):
    dense, layer, x = pair(name)
    assert isinstance(layer, type(dense))
    assert 0 < relative_error(layer(x), dense(x)) < 0.012
    dense.weight.copy_(layer.weight)
    pixels = rotate(layer.spec.activations.fake_quantize(x.movedim(1, -1).flatten(0, -2)), 16)
    expected = dense(pixels.view(x.movedim(1, -1).shape).movedim(-1, 1).contiguous())
    assert relative_error(layer(x), expected) < 1e-5
    assert layer(x).is_contiguous()
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))


def test_it_takes_what_torchs_layer_takes_and_refuses_the_rest():
    _, layer, x = pair()
    assert torch.equal(layer(x[1]), layer(x)[1])
    assert layer(x[:0]).shape == (0, 6, 4, 5)
    assert layer(x.contiguous(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), layer(x.bfloat16()))
    with pytest.raises(RuntimeError, match=r"The input is \[2, 8, 7, 9\]"):
        layer(x[:, :8])
    with pytest.raises(RuntimeError, match="smaller than this layer's kernel"):
        pair("causal")[1](torch.randn(1, 16, 1, 2, 9))
    with pytest.raises(RuntimeError, match="Move both to one device"):
        layer.to("meta")(x)


def test_gradients_are_the_dequantized_layers():
    dense, layer, x = pair("video")
    dense.weight.copy_(layer.weight)
    with torch.enable_grad():
        x.requires_grad_()
        gradients = [
            torch.autograd.grad(F.silu(module(x), inplace=True).sum(), (x, module.bias)) for module in (layer, dense)
        ]
    assert all(relative_error(*both) < 0.01 for both in zip(*gradients, strict=True))


def test_the_taps_of_a_frame_sum_to_the_nearest_code():
    dense, layer, _ = pair("causal")
    exact = (rotate(dense.weight.movedim(1, -1).flatten(1), 16) / layer.fields["weight_scale"]).view(6, 3, 9, 16)
    errors = layer.weight_codes.view(exact.shape) - exact
    assert errors.sum(2).abs().max() < 0.505
    assert errors.abs().max() < 1
    assert errors.square().mean() < 1.2 * (exact.round() - exact).square().mean()


@pytest.mark.parametrize("layout", ["dense", "channels_last", "upsampling"])
def test_a_weight_comes_back_from_its_matrix(layout):
    weight = torch.randn(5, 4, 3, 3)
    torch.testing.assert_close(weight_of_matrix(matrix_of_weight(weight, layout), weight.shape, layout), weight)


@pytest.mark.parametrize("forget", [dict, copy.copy], ids=["safetensors", "torch.save"])
def test_codes_in_one_order_never_load_into_a_layer_that_reads_another(forget):
    """With 16 channels and 3 taps, both layers rotate alike and store the same shapes."""

    def model(recipe):
        holder = nn.Sequential(nn.Conv2d(16, 6, (1, 3)))
        dqc.quantize(holder, recipe)
        return holder

    for theirs, ours in ((W8A8, "int8"), ("int8", W8A8)):
        with pytest.raises(dqc.DqcError, match="with channels last"):
            model(ours).load_state_dict(forget(model(theirs).state_dict()))
    source, target, x = model(W8A8), model(W8A8), torch.randn(1, 16, 4, 4)
    target.load_state_dict(forget(source.state_dict()))
    assert torch.equal(target(x), source(x))


def test_grouped_layers_and_other_formats_stay_weight_only_and_computed_weights_unquantized():
    layers = nn.Conv2d(16, 16, 3, groups=4), Causal(16, 4, 3), nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
    overrides = {"[02]": {"method": "int8", "activations": "int8"}, "1": {"method": "fp8", "activations": "fp8"}}
    plan = dqc.quantize(nn.Sequential(*layers), {"method": "none", "overrides": overrides})
    assert [row.label for row in plan][:3] == ["int8 weight-only", "fp8 weight-only", "none"]
