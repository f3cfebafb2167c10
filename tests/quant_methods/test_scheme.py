import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given
from hypothesis import strategies as st

from dqc import DqcError, streaming
from dqc.quant_methods import METHODS, spec_for
from dqc.streaming import WeightSource, quantize_weight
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
def test_the_default_scale_is_the_smallest_that_clips_nothing(method):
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
        if abs(value) > 1:
            assert restored[2, 40].item() == pytest.approx(value, rel=0.26)


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_are_never_hidden(scheme, poison):
    matrix = torch.randn(3, 40)
    matrix[1, 5] = poison
    assert scheme.quantize(matrix).dequantize()[1].isnan().any()
    assert scheme.round_trip(matrix)[1].isnan().any()
    with pytest.raises(DqcError, match=r"block\.weight holds NaN or Inf"):
        quantize_weight(WeightSource.of("block.weight", matrix), scheme, CPU)


@given(st.sampled_from(SCHEMES), st.integers(1, 300), st.integers(1, 300), st.integers(1, 5000))
def test_pieces_and_round_trips_equal_the_whole(scheme, rows, columns, piece):
    matrix = wide_ranging(rows, columns)
    untouched, whole = matrix.clone(), scheme.quantize(matrix)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "CPU_PIECE", piece)
        pieced = quantize_weight(WeightSource.of("w", matrix), scheme, CPU)
    assert torch.equal(pieced.codes.view(torch.uint8), whole.codes.view(torch.uint8))
    assert torch.equal(pieced.scales, whole.scales)
    assert torch.equal(scheme.round_trip(matrix), whole.dequantize())
    assert torch.equal(matrix, untouched)
