import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dqc.backends import BACKENDS, Problem, choose
from dqc.backends.base import rescale
from dqc.backends.choice import forget_choices
from dqc.kernels.cpu import library
from dqc.kernels.cpu.launchers import cpu_float_matmul, cpu_int8_matmul, quantize_int8_rows, rescale_in_place
from dqc.quant_methods import METHODS, spec_for
from tests.support.models import SPECS

pytestmark = pytest.mark.skipif(library.obstacle() is not None, reason="the C++ kernels cannot be built here")


@given(st.integers(1, 80), st.integers(1, 120), st.integers(1, 1100))
def test_int8_sums_are_exact(rows, channels, columns):
    left, right = (torch.randint(-128, 128, (count, columns), dtype=torch.int8) for count in (rows, channels))
    left[0], right[0] = 127, -128
    assert torch.equal(cpu_int8_matmul(left, right).long(), left.long() @ right.long().T)


@pytest.mark.parametrize("method", ["int8", "fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_every_code_widens_to_its_value(method):
    scheme = METHODS[method]
    blank = scheme.quantize(torch.randn(1, 512 if "fp4" in method else 256))
    weight = replace(blank, codes=torch.arange(256).to(torch.uint8).view(blank.codes.dtype)[None])
    expected = weight.dequantize()[0]
    actual = BACKENDS["cpu_float"].product(torch.eye(weight.columns), weight)[:, 0]
    assert torch.equal(actual[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("columns", "rotation"), [(701, 256), (512, 0), (512, 256), (320, 256), (512, 16), (12, 64)])
def test_row_quantization_gives_its_twins_bits(dtype, columns, rotation):
    x = torch.randn(60, columns) * (20 * torch.randn(60, 1)).clamp(-95, 80).exp()
    x[0], x[1, 3], x[2] = 0, torch.finfo(dtype).max, torch.arange(columns) % 255 / 2
    twin = spec_for("int8", rotation=rotation).activations.quantize(x.to(dtype))
    codes, scales = quantize_int8_rows(x.to(dtype), rotation)
    assert torch.equal(codes, twin.codes)
    assert torch.equal(scales, twin.scales)
    assert quantize_int8_rows(torch.tensor([[1, math.nan, 0, 0], [math.inf, 1, 0, 0]]), rotation)[1].isnan().all()


def test_rescaling_gives_its_twins_bits():
    operands = torch.randint(-(2**24), 2**24, (70, 531), dtype=torch.int32), torch.rand(70, 1), torch.rand(531, 1)
    bias = torch.randn(531)
    expected = rescale(*operands, bias, torch.float32)
    assert torch.equal(rescale_in_place(*operands, bias), expected)


def test_the_result_does_not_depend_on_the_number_of_threads():
    x, weight, before = torch.randn(50, 900), METHODS["fp8"].quantize(torch.randn(100, 900)), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(cpu_float_matmul(x, weight.codes, "e4m3", weight.scales, 1, 0))
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_without_a_compiler_layers_still_run_and_the_refusal_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    forget_choices()
    assert "g++" in library.obstacle()
    assert choose(Problem(SPECS["fp8"], 64, 64, torch.float32, torch.device("cpu"))).name in ("cpu_torch", "reference")
    forget_choices()


@pytest.fixture
def quick_build(monkeypatch, tmp_path):
    """A cache of its own, and a compiler that copies the library that is built already. Returns its calls."""
    calls, built = [], Path(library._library("matmul")._name).read_bytes()

    def compiler(command, **options):
        calls.append(command)
        command[-1].write_bytes(built)

    monkeypatch.setenv("DQC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library.subprocess, "run", compiler)
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    return calls


@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_a_damaged_library_is_built_again_with_a_warning(quick_build, kept_share, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:  # As another process would leave it: this one has never opened it.
        patch.setattr(library.ctypes, "CDLL", Path)
        path = library._library("matmul")
    path.write_bytes(path.read_bytes()[: int(kept_share * path.stat().st_size)])
    ones = torch.ones(1, 5, dtype=torch.int8)
    assert cpu_int8_matmul(ones, ones).item() == cpu_int8_matmul(ones, ones).item() == 5
    assert len(quick_build) == 2
    assert "is damaged" in caplog.text


def test_a_cache_that_cannot_be_written_costs_only_a_warning(quick_build, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert library.obstacle() is None
    assert "DQC_CACHE" in caplog.text
