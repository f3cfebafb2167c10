import itertools
import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import dqc
from dqc.backends import trellis
from dqc.layers import weight_pieces
from dqc.layers.weight_pieces import WeightSource, quantize_weight
from dqc.quant_methods import QuantSpec, Scheme, spec_for
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.trellis import search_in_torch, trellis_search
from dqc.quant_methods.trellis_code import TrellisCode, decode_in_torch
from tests.support.models import relative_error

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/format.md").read_text()
CPU = torch.device("cpu")
WIDTHS = (3, 4, 5, 6)
every_width = pytest.mark.parametrize("bits", WIDTHS)


def values_by_the_manual(row, b, columns, scale):
    """Steps 1 to 6 of "Trellis codes" in docs/format.md, with nothing from dqc."""
    number = int.from_bytes(row, "little")
    symbols = [number >> i * b & 2**b - 1 for i in range(columns)]
    if scale < 0:
        return [symbol - 2**b * (symbol >= 2 ** (b - 1)) for symbol in symbols]
    multiplier = int(re.search(r"\| \*M\* \|(.*)", MANUAL)[1].split("|")[b - 3])
    c0, c1, c2, c3 = map(int, re.search(r"slope = (\d+) .*u2, (\d+).*u8, (\d+).*u32, (\d+)", MANUAL).groups())

    def mul(x, y):
        return (x * y + 16384) >> 15

    values = []
    for ring in (symbols[first : first + 128] for first in range(0, columns, 128)):
        for i in range(len(ring)):
            window = sum(ring[(i + k) % len(ring)] * 2 ** (k * b) for k in range(4)) % 2048
            u = (2 * (window * multiplier % 2048 >> 7 - b) + 1) * 2 ** (11 - b)
            u -= 65536 * (u >= 32768)
            u2, _, u8, _, u32 = list(itertools.accumulate(range(5), lambda x, _: mul(x, x), initial=u))[1:]
            values.append(mul(mul(u, c0 + mul(u2, c1) + mul(u8, c2) + mul(u32, c3)), 128))
    return values


def decoded_by_the_manual(codes, scales, bits, columns):
    rows = zip(codes.tolist(), scales.flatten().tolist(), strict=True)
    return torch.tensor([values_by_the_manual(bytes(row), bits, columns, scale) for row, scale in rows])


def scheme_of(bits, rotation=None):
    return spec_for(f"w{bits}a8", rotation=rotation).weights


def test_the_manuals_example_is_right():
    row, values = re.search(r"the row `(.*)` has the six values `(.*)`", MANUAL).groups()
    assert values_by_the_manual(bytes.fromhex(row), 4, 6, 1) == [int(value) for value in values.split()]


@settings(max_examples=30)
@given(st.sampled_from(WIDTHS), st.one_of(st.integers(1, 400), st.sampled_from([128, 256, 2048])))
def test_any_bytes_decode_as_the_manual_says(bits, columns):
    codes = torch.randint(0, 256, (4, math.ceil(columns * bits / 8)), dtype=torch.uint8)
    code, scales = TrellisCode(bits), torch.tensor([[1.0], [-1.0], [1e-38], [3.0]])
    expected = decoded_by_the_manual(codes, scales, bits, columns)
    assert torch.equal(code.decode(codes, scales, columns).long(), expected)
    assert torch.equal(decode_in_torch(codes, scales, code.levels(CPU), bits, columns).long(), expected)


@every_width
def test_stored_weights_decode_as_they_did_and_are_encoded_alike_on_any_machine(bits):
    stored = load_file(ROOT / "tests/fixtures/version-2/trellis.safetensors")
    codes, scales, values = (stored[f"{bits}.{name}"] for name in ("weight", "weight_scale", "values"))
    assert torch.equal(decoded_by_the_manual(codes, scales, bits, values.shape[1]), values.long())
    assert {-1, 1} == set(scales.sign().flatten().tolist())
    ours = scheme_of(bits).quantize(stored["original"])
    assert torch.equal(ours.codes, codes)
    assert torch.equal(ours.scales, scales)
    assert torch.equal(ours.dequantize(), values * scales)


@pytest.mark.parametrize(("bits", "decibels"), [(3, 17.0), (4, 23.0), (5, 28.7), (6, 34.3)])
def test_normal_weights_reach_their_fidelity_in_really_packed_storage(bits, decibels):
    weight = torch.randn(96, 768) * torch.randn(96, 1).mul(0.3).exp()
    result = scheme_of(bits).quantize(weight)
    assert -20 * math.log10(relative_error(rotate(result.dequantize(), 256), weight)) > decibels
    assert 8 * sum(t.untyped_storage().nbytes() for t in (result.codes, result.scales)) < (bits + 0.1) * weight.numel()


def test_the_search_finds_the_best_of_all_strings():
    code, targets = TrellisCode(3), (600 * torch.randn(6, 5)).round().short()
    strings = torch.tensor(list(itertools.product(range(8), repeat=5)))
    values = decode_in_torch(code.pack(strings), torch.ones(len(strings), 1), code.levels(CPU), 3, 5).float()
    seams = (strings[:, 0] + 8 * strings[:, 1] + 64 * strings[:, 2]) % code.states
    errors = (values - targets[:, None] / 16).square().sum(2)
    found = trellis_search(targets, seams[errors.argmin(1)].short(), code.levels(CPU), 3)
    ours = code.decode(code.pack(found), torch.ones(6, 1), 5).float()
    # At 3 bits the search counts a squared error in fours.
    assert ((ours - targets / 16).square().sum(1) <= errors.amin(1) + 5 * 4).all()


@settings(max_examples=25)
@given(
    st.sampled_from(WIDTHS), st.integers(1, 40), st.integers(1, 128), st.sampled_from([0, 30, 550, 5000]), st.booleans()
)
def test_the_kernels_search_gives_its_twins_windows_even_on_ties_and_saturated_costs(bits, count, steps, size, is_ring):
    code, targets = TrellisCode(bits), (size * torch.randn(count, steps)).clamp(-2032, 2032).short()
    arguments = (
        targets,
        torch.randint(code.states, (count,), dtype=torch.int16) if is_ring else None,
        code.levels(CPU),
        bits,
    )
    assert torch.equal(trellis_search(*arguments), search_in_torch(*arguments))


@every_width
def test_the_bytes_do_not_depend_on_threads_pieces_or_a_compiler(bits, monkeypatch, caplog):
    weight, scheme, before = awkward_weight(200), scheme_of(bits), torch.get_num_threads()
    results = [scheme.quantize(weight)]
    monkeypatch.setattr(weight_pieces, "CPU_PIECE", 7000)
    torch.set_num_threads(3)
    try:
        results.append(quantize_weight(WeightSource.of("w", weight), scheme, CPU))
    finally:
        torch.set_num_threads(before)
    monkeypatch.setattr(trellis.library, "obstacle", lambda part: f"needs g++ for {bits} bits")
    results.append(scheme.quantize(weight[:12]))
    assert "many times slower" in caplog.text
    for result in results[1:]:
        assert torch.equal(result.codes, results[0].codes[: result.rows])
        assert torch.equal(result.scales, results[0].scales[: result.rows])


def awkward_weight(columns):
    """Six kinds of row, eight times over."""
    normal, place = torch.randn(8, columns), torch.randint(columns, (8, 1))
    kinds = [
        normal,
        normal * 0,
        normal.scatter(1, place, 3000 * torch.randn(8, 1)),
        normal / torch.randn(8, columns),
        normal[:, :1].expand(-1, columns),
        normal.abs() * (torch.rand(8, columns) < 0.1),
    ]
    return torch.stack(kinds, dim=1).flatten(0, 1)


def plainly_rounded(matrix, bits):
    steps = matrix.abs().amax(1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
    return (matrix / steps).round() * steps


@given(st.sampled_from(WIDTHS), st.one_of(st.integers(1, 40), st.sampled_from([129, 255, 320, 701, 1024])))
def test_no_row_is_worse_than_plain_rounding(bits, columns):
    weight = awkward_weight(columns)
    ours, rotated = scheme_of(bits).quantize(weight).dequantize().double(), rotate(weight, 256).double()
    errors, plain = ((values - rotated).norm(dim=1) for values in (ours, plainly_rounded(rotated, bits)))
    assert (errors <= plain + 1e-6 * rotated.norm(dim=1)).all()
    assert not ours[1::6].any()


@every_width
@pytest.mark.parametrize("size", [30, 300, 1e3, 3e3, 1e5])
def test_a_huge_outlier_is_no_worse_than_under_plain_rounding_with_no_rotation(bits, size):
    weight = torch.randn(32, 1024)
    weight[:, 77] = size
    ours = rotate(scheme_of(bits).quantize(weight).dequantize(), 256)
    assert relative_error(ours, weight) <= 1.001 * relative_error(plainly_rounded(weight, bits), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_extremes_stay_finite_and_nan_is_never_hidden(dtype):
    limits, scheme = torch.finfo(dtype), scheme_of(4, rotation=0)
    sizes = torch.tensor([limits.tiny * limits.eps, limits.tiny, limits.max, -limits.max], dtype=dtype)
    assert scheme.quantize(sizes[:, None] * torch.rand(4, 70).to(dtype)).dequantize(dtype).isfinite().all()
    for poison in (math.nan, math.inf):
        matrix = torch.randn(3, 40).to(dtype)
        matrix[1, 5] = poison
        assert scheme.quantize(matrix).dequantize().isnan().all(1).tolist() == [False, True, False]
        with pytest.raises(dqc.DqcError, match="holds NaN or Inf"):
            quantize_weight(WeightSource.of("w", matrix), scheme, CPU)


def test_a_kernel_that_differs_from_its_twin_is_not_used(monkeypatch, caplog):
    weight = scheme_of(4).quantize(torch.randn(4, 256))
    expected = weight.dequantize()
    monkeypatch.setattr(trellis.launchers, "decode_into", lambda out, *operands: out.zero_())
    monkeypatch.setattr(trellis, "_checked", trellis._checked.__wrapped__)
    assert torch.equal(weight.dequantize(), expected)
    assert "differs from plain torch" in caplog.text


def test_only_weights_with_a_scale_for_each_row_can_be_trellis_coded():
    assert spec_for("w4a8").activations == spec_for("int8").activations
    with pytest.raises(ValueError, match="unknown scheme"):
        Scheme("trellis4", "fp32", 1, 32)
    with pytest.raises(ValueError, match="only weights"):
        QuantSpec("w4a8", scheme_of(4), scheme_of(4))
