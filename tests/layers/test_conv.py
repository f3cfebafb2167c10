import copy

import pytest
import torch
from torch import nn

from tests.support.models import RECIPES, quantized, relative_error

OPTIONS = [
    {"kernel_size": 1, "bias": False},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (3, 5), "groups": 3, "dilation": 2, "padding": "same", "padding_mode": "reflect"},
]


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_convolution_is_the_dense_one_with_rounded_weights(recipe, options):
    dense, x = nn.Conv2d(9, 6, **options), torch.randn(2, 9, 12, 12)
    layer = quantized(copy.deepcopy(dense), recipe)
    assert layer.spec.activations is None
    assert 0 < relative_error(layer.weight, dense.weight) < 0.2
    dense.weight.copy_(layer.weight)
    assert torch.equal(layer(x), dense(x))
    assert relative_error(layer.bfloat16()(x.bfloat16()), dense(x)) < 0.01


def test_a_bias_trains_and_fp16_keeps_huge_and_infinite_inputs():
    original = nn.Conv2d(64, 8, 2).half()
    inputs = (torch.randn(2, 64, 3, 3).sign() * 20_000).half()
    expected = nn.functional.conv2d(inputs.float(), original.weight.float(), original.bias.float())
    layer = quantized(original, "int8")
    assert relative_error(layer(inputs), expected) < 0.02
    inputs[1, 0, 1, 1] = torch.inf
    assert not layer(inputs)[1].isfinite().any()
    with torch.enable_grad():
        layer(torch.zeros_like(inputs)).sum().backward()
    assert layer.bias.grad.tolist() == [2 * 2 * 2] * 8


def test_a_weight_that_is_not_loaded_is_an_error_and_no_garbage():
    layer = quantized(nn.Conv2d(32, 32, 3), "int8").to("meta")
    with pytest.raises(RuntimeError, match="Move both to one device"):
        layer(torch.randn(1, 32, 8, 8))
