import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.backends.hardware import cpu_has_int8_dot
from tests.support.cli import python
from tests.support.models import SPECS, quantized

CPU = torch.device("cpu")


def willing(problem):
    return [backend for backend in BACKENDS.values() if backend.refusal(problem) is None]


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_willing_backend_passes_the_check(name, dtype):
    for shape in ((131, 259), (1, 1)):
        problem = Problem(SPECS[name], *shape, dtype, CPU)
        faults = {backend.name: Trial.of(problem).fault(backend) for backend in willing(problem)}
        assert len(faults) > 1
        assert not any(faults.values()), faults


@given(
    st.sampled_from(list(SPECS.values())),
    st.sampled_from([1, 6, 7, 33, 530]),
    st.integers(1, 200),
    st.integers(1, 2200),
)
def test_backends_equal_an_fp64_product_of_the_quantized_values(spec, rows, channels, columns):
    x, bias = torch.randn(columns, rows).T, torch.randn(channels)
    weight = spec.weights.quantize(torch.randn(channels, columns))
    inputs = spec.activations.quantize(x).dequantize() if spec.activations else x
    expected = inputs.double() @ weight.dequantize().double().T + bias
    for backend in willing(Problem(spec, channels, columns, torch.float32, CPU)):
        actual = backend.linear(x, spec.activations, weight, bias)
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-3, msg=backend.name)


def test_int8_sums_that_would_overflow_are_left_to_floats():
    assert not any(backend.native for backend in willing(Problem(SPECS["int8"], 4, 140_000, torch.float32, CPU)))


@pytest.mark.parametrize("recipe", ["int8", "fp8", "w4a8", {"method": "int8", "activations": "none"}], ids=str)
@pytest.mark.parametrize("rows", [1, 2000])
def test_a_cpu_input_to_weights_that_are_elsewhere_is_an_error_on_every_backend(recipe, rows, monkeypatch):
    problem = quantized(torch.nn.Linear(256, 256), recipe).problem(CPU, torch.float32)
    for pin in ("", *(backend.name for backend in willing(problem))):
        monkeypatch.setenv("DQC_BACKEND", pin)
        layer = quantized(torch.nn.Linear(256, 256), recipe).to("meta")
        with pytest.raises(RuntimeError, match="Move both to one device"):
            layer(torch.randn(rows, 256))


WITHOUT_VNNI = """
import torch
from dqc.backends import BACKENDS
from dqc.backends import Problem
from dqc.backends import choose
from dqc.backends.check import Trial
from dqc.quant_methods import METHODS
from dqc.quant_methods import spec_for

problems = {method: Problem(spec_for(method), 250, 515, torch.float32, torch.device("cpu")) for method in METHODS}
trial = Trial.of(problems["int8"])
assert choose(problems["int8"]).name != "cpu_vnni"
assert trial.fault(BACKENDS["cpu_int16"]) is None
for method, problem in problems.items():
    assert Trial.of(problem).fault(BACKENDS["trellis_cpu_float" if METHODS[method].trellis else "cpu_float"]) is None
print(trial.fault(BACKENDS["cpu_vnni"]))
"""


@pytest.mark.skipif(not cpu_has_int8_dot(), reason="the other tests already run without VNNI here")
@pytest.mark.slow
def test_with_avx2_alone_int8_is_exact_and_the_check_sees_onednn_saturate():
    result = python("-c", WITHOUT_VNNI, ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2")
    assert result.returncode == 0, result.stderr
    assert "off by" in result.stdout or torch.backends.cpu.get_cpu_capability() == "AVX2"
