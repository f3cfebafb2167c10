import ml_dtypes
import numpy as np
import pytest
import torch

from dqc.quant_methods.scheme import ELEMENTS, SCALES

ORACLES = {"e4m3": (ml_dtypes.float8_e4m3fn, 256), "e2m1": (ml_dtypes.float4_e2m1fn, 16)}


def code_points(name):
    dtype, count = ORACLES[name]
    return np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)


def around_every_tie(grid):
    grid = np.unique(grid[np.isfinite(grid)])
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, np.float32([-0.0, 1e-45, 1e4, 3e38, -3e38])])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def test_every_fp8_code_decodes_as_the_oracle_does():
    decoded = ELEMENTS["e4m3"].decode(torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)[None])[0]
    np.testing.assert_array_equal(decoded, code_points("e4m3"))
    assert decoded[128].signbit()


def test_every_fp4_byte_decodes_with_the_low_nibble_first():
    decoded = ELEMENTS["e2m1"].decode(torch.arange(256).to(torch.uint8)[None]).view(256, 2).numpy()
    expected = code_points("e2m1")[np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1)]
    np.testing.assert_array_equal(decoded.view(np.int32), expected.view(np.int32))


def test_every_e8m0_code_decodes_as_the_oracle_does():
    expected = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(SCALES["e8m0_up"].decode(torch.arange(256).to(torch.uint8)), expected)


@pytest.mark.parametrize("name", ORACLES)
def test_minifloats_round_like_the_oracle_on_both_sides_of_every_tie(name):
    element, values = ELEMENTS[name], around_every_tie(code_points(name))
    expected = values.clip(-element.largest, element.largest).astype(ORACLES[name][0])
    codes = element.encode(torch.tensor(values)[None])[0].view(torch.uint8).numpy()
    if element.bits == 4:
        codes = np.stack([codes % 16, codes // 16], axis=1).ravel()[: len(values)]
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    np.testing.assert_array_equal(element.round_(torch.tensor(values)), expected.astype(np.float32))


def test_int8_rounds_ties_to_even_and_stays_symmetric():
    values = around_every_tie(np.arange(-130, 131, dtype=np.float32))
    np.testing.assert_array_equal(ELEMENTS["int8"].encode(torch.tensor(values)), np.rint(values).clip(-127, 127))
