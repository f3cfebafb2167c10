import copy
import math

import pytest
import torch
from torch import nn

import dqc
from tests.support.models import RECIPES, quantized, relative_error

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
# Two roundings of about 0.7%, 2.7% and 12% each. The lower bounds fail a layer that only pretends.
ERROR_RANGES = {
    "int8": (0.002, 0.012),
    "fp8": (0.02, 0.045),
    "mxfp8": (0.02, 0.045),
    "mxfp4": (0.1, 0.2),
    "nvfp4": (0.08, 0.15),
}


@every_recipe
def test_the_error_is_that_of_the_format(recipe):
    dense, x = nn.Linear(300, 130), torch.randn(64, 300)
    layer = quantized(copy.deepcopy(dense), recipe)
    low, high = ERROR_RANGES[layer.spec.method]
    assert low < relative_error(layer(x), dense(x)) < high


@every_recipe
def test_any_shape_and_stride(recipe):
    layer, x = quantized(nn.Linear(33, 5, bias=False), recipe), torch.randn(4, 6, 66)
    for view in (x[..., ::2], x[0, 0, :33], x[:1, :1, 1:34], x[..., :33].transpose(0, 1), x[:0, :, :33]):
        assert layer(view).shape == (*view.shape[:-1], 5)
        assert torch.equal(layer(view), layer(view.contiguous()))
    with pytest.raises(RuntimeError, match="66 features"):
        layer(x)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_finite_wherever_the_dense_layer_is(recipe, dtype):
    dense = nn.Linear(96, 8).to(dtype)
    dense.weight[0], dense.weight[1, :32] = 0, 0
    x = torch.randn(5, 96).to(dtype)
    x[0], x[1, :32], x[2], x[3, 7] = 0, 0, torch.finfo(dtype).tiny, torch.finfo(dtype).max
    assert dense(x).isfinite().all()
    result = quantized(dense, recipe)(x)
    assert result.isfinite().all()
    assert torch.equal(result[0], dense.bias)


@every_recipe
def test_nan_in_an_input_reaches_the_output(recipe):
    x = torch.randn(9, 40)
    x[3, 1] = math.nan
    assert quantized(nn.Linear(40, 8), recipe)(x)[3].isnan().all()


@every_recipe
def test_casts_change_the_compute_dtype_and_never_the_stored_bytes(recipe):
    layer = quantized(nn.Linear(64, 16), recipe)
    stored = layer.weight_codes.clone(), layer.weight_scale.clone()
    for cast, dtype in ((layer.half, torch.half), (lambda: layer.type(torch.bfloat16), torch.bfloat16)):
        cast()
        assert layer.compute_dtype == layer.weight.dtype == layer(torch.ones(64, dtype=dtype)).dtype == dtype
        assert all(map(torch.equal, stored, (layer.weight_codes, layer.weight_scale)))


def test_autocast_gives_its_dtype_and_the_same_numbers():
    layer, x = quantized(nn.Linear(64, 16), "fp8"), torch.randn(9, 64)
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(x)
    assert torch.equal(result, layer(x.bfloat16()))


def test_gradients_pass_as_through_the_dequantized_weight():
    layer, x = quantized(nn.Linear(64, 16), "int8"), torch.randn(3, 64, requires_grad=True)
    with torch.enable_grad():
        layer(x).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * layer.dequantize().sum(0).expand(3, 64))


@pytest.mark.parametrize("input_is_trained", [False, True])
def test_a_trainable_bias_gets_the_dense_layers_gradient(input_is_trained):
    dense, x, upstream = nn.Linear(64, 16), torch.randn(2, 3, 64, requires_grad=input_is_trained), torch.randn(2, 3, 16)
    layer = quantized(copy.deepcopy(dense), "int8")
    with torch.enable_grad():
        for module in (dense, layer):
            module(x).backward(upstream)
    torch.testing.assert_close(layer.bias.grad, dense.bias.grad)


@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_fp16_inputs_that_rotate_out_of_range_are_not_clipped(method):
    dense = nn.Linear(256, 32)
    dense.weight /= 8
    x = torch.randn(6, 256).sign() * torch.tensor([6e4, 6e4, 1e4, 1.0, 1e-3, 0.0])[:, None]
    layer = quantized(dense.half(), {"method": method, "activations": "none", "rotation": True})
    expected = nn.functional.linear(x.half().double(), layer.dequantize(torch.float32).double(), layer.bias.double())
    assert all(relative_error(*rows) < 2e-3 for rows in zip(layer(x.half()), expected, strict=True))


def test_hooks_on_the_dense_layer_still_fire():
    dense, seen = nn.Linear(8, 8), []
    dense.register_forward_hook(lambda module, inputs, output: seen.append(module))
    layer = quantized(dense, "int8")
    layer(torch.ones(8))
    assert seen == [layer]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_weight_reads_like_a_tensor_and_refuses_every_write(mode):
    layer = quantized(nn.Linear(64, 16), "mxfp4")
    dense = layer.dequantize()
    with mode():
        assert isinstance(layer, nn.Linear)
        assert torch.equal(layer.weight.data + layer.weight.T.T, 2 * dense)
        assert torch.equal(layer.weight.chunk(2)[1].double(), dense[8:].double())
        assert layer.weight.clone().zero_().sum() == 0
        writes = [
            lambda: layer.weight.add_(1),
            lambda: layer.weight.data.copy_(dense),
            lambda: layer.weight[0].zero_(),
            lambda: layer.weight.chunk(2)[0].zero_(),
            lambda: layer.weight.__setitem__(0, 1.0),
            lambda: torch.add(dense, 1, out=layer.weight),
            lambda: setattr(layer.weight, "data", dense),
            lambda: setattr(layer, "weight", nn.Parameter(dense)),
        ]
        for write in writes:
            with pytest.raises(dqc.DqcError, match="read-only"):
                write()


def test_rotation_is_int8s_default_and_tames_an_outlier_channel():
    dense, x = nn.Linear(512, 64), torch.randn(32, 512)
    x[:, 7] *= 60
    rotated, plain = (quantized(copy.deepcopy(dense), {"method": "int8", **keys}) for keys in ({}, {"rotation": False}))
    assert relative_error(rotated(x), dense(x)) < relative_error(plain(x), dense(x)) / 3
    assert relative_error(rotated.weight, dense.weight) < 0.01
