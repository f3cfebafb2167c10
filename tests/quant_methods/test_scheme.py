import math
from dataclasses import replace

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given
from hypothesis import strategies as st

from dqc import DqcError
from dqc.kernels.cpu.launchers import rotate_quickly
from dqc.layers import weight_pieces
from dqc.layers.weight_pieces import WeightSource, quantize_weight
from dqc.quant_methods import METHODS, spec_for
from dqc.quant_methods.rotation import rotate, rotate_by_matmul
from dqc.quant_methods.scheme import narrow_to
from tests.support.models import SPECS

SCHEMES = sorted({s for spec in SPECS.values() for s in (spec.weights, spec.activations) if s}, key=repr)
MX = {"mxfp8": formats.format_info_mxfp8_e4m3, "mxfp4": formats.format_info_mxfp4_e2m1}
CPU = torch.device("cpu")


def wide_ranging(rows, columns):
    return torch.randn(rows, columns) * (8 * torch.randn(rows, 1)).exp()


@pytest.mark.parametrize("method", MX)
def test_the_floor_rule_is_gfloats_mx(method):
    matrix = wide_ranging(40, 32)
    expected = [gfloat.quantize_block(MX[method], row, gfloat.compute_scale_amax) for row in matrix.double().numpy()]
    scheme = spec_for(method, scale_rounding="floor").weights
    np.testing.assert_array_equal(scheme.quantize(matrix).dequantize(), np.array(expected))


@pytest.mark.parametrize("method", MX)
def test_the_scale_of_activations_is_the_smallest_that_clips_nothing(method):
    largest = MX[method].etype.max
    exact = torch.tensor([largest * 2.0**power for power in range(-100, 100, 7)])
    maxima = torch.cat([exact, exact.nextafter(exact * 2), exact.nextafter(exact * 0), wide_ranging(50, 1).abs()[:, 0]])
    scales = 2.0 ** (METHODS[method].quantize(maxima[:, None]).scales[:, 0].double() - 127)
    assert (maxima <= largest * scales).all()
    assert (maxima > largest * scales / 2).all()


@pytest.mark.parametrize("granularity", ["channel", "tensor", "block"])
def test_fp8_matches_a_loop_over_its_blocks(granularity):
    matrix = wide_ranging(130, 300).numpy()
    height, width = {"channel": (1, 300), "tensor": (130, 300), "block": (128, 128)}[granularity]
    expected = np.empty_like(matrix)
    for top in range(0, 130, height):
        for left in range(0, 300, width):
            place = np.s_[top : top + height, left : left + width]
            scale = np.abs(matrix[place]).max() / np.float32(448)
            expected[place] = (matrix[place] / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    scheme = spec_for("fp8", granularity=granularity).weights
    np.testing.assert_array_equal(scheme.quantize(torch.tensor(matrix)).dequantize(), expected)


def test_int8_matches_numpy():
    matrix = wide_ranging(9, 70).numpy()
    scales = np.abs(matrix).max(axis=1, keepdims=True) / np.float32(127)
    result = METHODS["int8"].quantize(torch.tensor(matrix))
    np.testing.assert_array_equal(result.codes, np.rint(matrix / scales))
    np.testing.assert_array_equal(result.scales, scales)


@pytest.mark.parametrize(("method", "bits"), [("fp8", 8.125), ("int8", 8.125), ("mxfp8", 8.25), ("mxfp4", 4.25)])
def test_storage_is_really_packed(method, bits):
    result = METHODS[method].quantize(torch.randn(8, 256))
    assert 8 * sum(t.untyped_storage().nbytes() for t in (result.codes, result.scales)) == bits * 8 * 256


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_zeros_and_extremes_stay_finite(scheme, dtype):
    limits = torch.finfo(dtype)
    for value in (0.0, limits.tiny * limits.eps, limits.tiny, limits.max, -limits.max):
        matrix = torch.zeros(3, 70, dtype=dtype)
        matrix[1], matrix[2, 40] = value, value
        restored = scheme.quantize(matrix).dequantize(dtype).double()
        assert restored.isfinite().all()
        assert not restored[0].any()
        if abs(value) > 1 and not scheme.rotation:
            assert restored[2, 40].item() == pytest.approx(value, rel=0.26)


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_are_never_hidden(scheme, poison):
    matrix = torch.randn(3, 40)
    matrix[1, 5] = poison
    assert scheme.quantize(matrix).dequantize()[1].isnan().any()
    assert scheme.fake_quantize(matrix)[1].isnan().any()
    with pytest.raises(DqcError, match=r"block\.weight holds NaN or Inf"):
        quantize_weight(WeightSource.of("block.weight", matrix), scheme, CPU)


@given(st.sampled_from(SCHEMES), st.integers(1, 300), st.integers(1, 300), st.integers(1, 5000))
def test_pieces_and_round_trips_equal_the_whole(scheme, rows, columns, piece):
    matrix = wide_ranging(rows, columns)
    untouched, whole = matrix.clone(), scheme.quantize(matrix)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_pieces, "CPU_PIECE", piece)
        pieced = quantize_weight(WeightSource.of("w", matrix), scheme, CPU)
    assert torch.equal(pieced.codes.view(torch.uint8), whole.codes.view(torch.uint8))
    assert torch.equal(pieced.multipliers, whole.multipliers)
    assert torch.equal(scheme.fake_quantize(matrix), whole.dequantize())
    assert torch.equal(matrix, untouched)


@pytest.mark.parametrize("method", MX)
def test_weights_get_the_power_of_two_with_the_least_error(method):
    matrix, element = wide_ranging(200, 32).double().numpy(), MX[method].etype
    around = np.floor(np.log2(np.abs(matrix).max(1, keepdims=True) / element.max))
    scales = [2 ** (around + step) for step in range(-3, 4)]
    errors = [((gfloat.round_ndarray(element, matrix / s, sat=True) * s - matrix) ** 2).sum(1) for s in scales]
    ours = spec_for(method).weights.quantize(torch.tensor(matrix).float()).dequantize().double().numpy()
    np.testing.assert_allclose(((ours - matrix) ** 2).sum(1), np.min(errors, axis=0), rtol=1e-5)


def test_nvfp4_is_e2m1_times_e4m3_times_one_fp32_scale():
    matrix = (torch.randn(9, 64) * torch.randn(9, 1).exp()).numpy()
    blocks, outer = matrix.reshape(9, 4, 16), np.abs(matrix).max() / np.float32(6 * 448)
    scales = (np.abs(blocks).max(2, keepdims=True) / outer / 6).astype(ml_dtypes.float8_e4m3fn).astype("f") * outer
    plain = ((blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f") * scales).reshape(9, 64)
    searching = spec_for("nvfp4").weights
    np.testing.assert_array_equal(replace(searching, scale="e4m3").fake_quantize(torch.tensor(matrix)), plain)
    errors = [
        ((result - matrix).reshape(9, 4, 16) ** 2).sum(2)
        for result in (searching.fake_quantize(torch.tensor(matrix)).numpy(), plain)
    ]
    assert (errors[0] <= errors[1] * 1.0001).all()
    assert errors[0].sum() < 0.85 * errors[1].sum()


def test_a_second_scale_fits_the_largest_of_each_512_values_exactly():
    matrix, scheme = torch.randn(5, 1100), spec_for("mxfp4", dual_scale=True).activations
    result = scheme.quantize(matrix)
    assert result.outer_scales.shape == (5, 3)
    for ours, original in zip(result.dequantize().split(512, 1), matrix.split(512, 1), strict=True):
        torch.testing.assert_close(ours.abs().amax(1), original.abs().amax(1))


@pytest.mark.parametrize(("columns", "group"), [(512, 256), (320, 64), (48, 16), (12, 4), (7, 1)])
def test_the_rotation_is_a_kronecker_power_in_the_widest_group_that_fits(columns, group):
    four, hadamard = (1 - 2 * np.eye(4)[::-1]) / 2, np.ones((1, 1))
    while len(hadamard) < group:
        hadamard = np.kron(hadamard, four)
    matrix = torch.randn(3, columns)
    expected = matrix.numpy() @ np.kron(np.eye(columns // group), hadamard)
    for turn in (rotate, rotate_by_matmul, rotate_quickly):
        np.testing.assert_allclose(turn(matrix, 256), expected, atol=1e-5)


def test_narrowing_to_fp16_saturates_finite_values_only():
    values = torch.tensor([7e4, -3e38, math.inf, -math.inf, math.nan])
    np.testing.assert_array_equal(narrow_to(values, torch.float16), [65504, -65504, math.inf, -math.inf, math.nan])
