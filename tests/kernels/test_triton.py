"""The Triton kernels against their twins: on a GPU if there is one, else in Triton's interpreter."""

import math

import pytest
import torch

from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.backends.hardware import cuda_capability
from dqc.quant_methods import spec_for
from dqc.quant_methods.rotation import rotate
from tests.support.models import SPECS, relative_error

pytest.importorskip("triton")
from dqc.kernels.gpu import mx_matmul, quantize, scaled_matmul, unpacking_matmul

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's BF16 is wrong.
DTYPES = [torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
SCHEMES = {s for spec in SPECS.values() for s in (spec.weights, spec.activations) if s and quantize.covers(s, 1)}
SCHEMES |= {spec_for("mxfp4", scale_rounding="floor").weights}
CASES = [
    ("triton_int8", "int8"),
    *(("triton_fp8", name) for name in ("fp8", "fp8-tensor")),
    ("triton_block_fp8", "fp8-block"),
    *(("triton_mx", name) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(("triton_unpacking", name) for name in SPECS),
]
PERSISTENT = [
    *([("overlapped_int8", "int8")] if DEVICE.type == "cuda" else []),
    ("persistent_int8", "int8"),
    ("persistent_fp8", "fp8"),
    ("persistent_fp8", "fp8-tensor"),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, inside the interpreter


def backend_for(name, spec, dtype):
    if DEVICE.type == "cuda" and (refusal := BACKENDS[name].refusal(Problem(spec, 64, 64, dtype, DEVICE))):
        pytest.skip(f"{name} {refusal}")
    return BACKENDS[name]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", sorted(SCHEMES, key=repr), ids=repr)
@pytest.mark.parametrize("columns", [1, 77, 1100])
def test_quantizing_gives_the_twins_bits(scheme, columns):
    x = torch.randn(7, columns + 5) * (10 * torch.randn(7, 1)).exp()
    x[0], x[1, 3], x[2] = 0, torch.finfo(torch.float32).max, (torch.arange(columns + 5) % 25 - 12) / 2
    for view in (x[:, 3:-2], x.T.contiguous().T[:, :columns]):
        twin, ours = scheme.quantize(view), quantize.quantize(view.to(DEVICE), scheme)
        assert torch.equal(ours.codes.cpu().view(torch.uint8), twin.codes.view(torch.uint8))
        assert torch.equal(ours.scales.cpu().view(torch.uint8), twin.scales.view(torch.uint8))
        assert torch.equal(quantize.fake_quantize(view.to(DEVICE), scheme).cpu(), twin.dequantize())


@pytest.mark.parametrize(("method", "columns"), [("int8", 256), ("mxfp8", 192), ("mxfp4", 768), ("nvfp4", 768)])
def test_wide_rotations_give_the_twins_bits(method, columns):
    scheme, x = spec_for(method, rotation=256).activations, torch.randn(2, columns)
    assert torch.equal(quantize.fake_quantize(x.to(DEVICE), scheme).cpu(), scheme.fake_quantize(x))


@pytest.mark.parametrize("columns", [12, 48, 192, 1280])
def test_rotating_alone_gives_the_twins_bits(columns):
    x = torch.randn(2, columns)
    assert torch.equal(quantize.triton_rotate(x.to(DEVICE), 256).cpu(), rotate(x, 256))


@pytest.mark.parametrize("scheme", sorted(SCHEMES, key=repr), ids=repr)
def test_quantizing_hides_no_nan_or_inf(scheme):
    x = torch.tensor([[1, math.nan], [math.inf, 1]], dtype=torch.float16, device=DEVICE)
    assert quantize.quantize(x, scheme).dequantize().isnan().all()
    assert quantize.fake_quantize(x, scheme).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "name"), CASES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 131), (135, 140, 258)], ids=str)
def test_matmuls_give_the_reference_at_ragged_sizes(backend, name, dtype, shape):
    assert_gives_the_reference(backend, name, dtype, shape)


@pytest.mark.parametrize(("backend", "name"), PERSISTENT)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 16, 16), (135, 272, 272)], ids=str)
def test_persistent_matmuls_give_the_reference_over_several_tiles_a_program(backend, name, dtype, shape):
    assert_gives_the_reference(backend, name, dtype, shape)


def assert_gives_the_reference(backend, name, dtype, shape):
    (rows, channels, columns), spec = shape, SPECS[name]
    x = (torch.randn(columns, rows) * torch.randn(rows).exp()).T.to(DEVICE, dtype)
    weight = spec.weights.quantize((torch.randn(channels, columns) * torch.randn(channels, 1).exp()).to(DEVICE))
    operands = x, spec.activations, weight, torch.randn(channels).to(DEVICE, dtype) if rows > 1 else None
    actual = backend_for(backend, spec, dtype).linear(*operands)
    assert relative_error(actual, BACKENDS["reference"].linear(*operands)) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("backend", "name"), [case for case in CASES if "tensor" not in case[1]])
def test_matmuls_pass_the_check_that_admits_them(backend, name):
    trial = Trial.of(Problem(SPECS[name], 40, 96, DTYPES[-1], DEVICE, few_rows=True))
    assert trial.fault(backend_for(backend, SPECS[name], DTYPES[-1])) is None


@pytest.mark.parametrize("tiling", scaled_matmul.TILINGS, ids=str)
def test_every_tiling_covers_each_output_once(monkeypatch, tiling):
    if DEVICE.type == "cuda" and tiling.needs > torch.cuda.get_device_properties().shared_memory_per_block_optin:
        pytest.skip("the card's shared memory is too small")
    monkeypatch.setattr(scaled_matmul, "TILINGS", (tiling._replace(needs=0),))
    sizes = 9 * tiling.rows + 1, tiling.channels + 1  # More than one band of row tiles.
    left, right = (torch.randint(-127, 128, (count, 16), dtype=torch.int8) for count in sizes)
    one = torch.ones(1, 1, device=DEVICE)
    result = scaled_matmul.triton_scaled_matmul(left.to(DEVICE), one, right.to(DEVICE), one, None, torch.float32)
    assert torch.equal(result.cpu(), left.float() @ right.float().T)


@pytest.mark.parametrize(
    ("backend", "name"), [("triton_fp8", "fp8"), ("triton_mx", "mxfp4"), ("triton_unpacking", "fp8")]
)
def test_the_compiler_sees_the_quantization_and_one_operator_for_the_matmul(backend, name):
    spec, graphs = SPECS[name], []
    chosen = backend_for(backend, spec, torch.float16)
    x, weight = torch.randn(20, 64, device=DEVICE).half(), spec.weights.quantize(torch.randn(32, 64, device=DEVICE))

    def layer(x):
        return chosen.linear(x, spec.activations, weight, None)

    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert torch.equal(compiled(x), layer(x))
    assert "amax" in graphs[0].code
    assert graphs[0].code.count("torch.ops.dqc.") == 1


def test_the_operators_describe_their_results_truly():
    x = torch.randn(5, 70, device=DEVICE).half()
    codes, scales = torch.ops.dqc.triton_quantize(x, "e2m1", "e8m0_up", 32, 0)
    calls = {
        "triton_quantize": (x, "int8", "fp32", 0, 256),
        "triton_rotate": (x[:, :64], 256),
        "triton_fake_quantize": (x.T, "e4m3", "e8m0_up", 32, 0),
        unpacking_matmul.triton_unpacking_matmul.__name__: (x, codes, scales, None, 1, 32),
    }
    if DEVICE.type == "cpu" or cuda_capability(DEVICE) >= (10, 0):
        calls[mx_matmul.triton_mx_matmul.__name__] = (codes, scales, codes, scales, None, torch.float16)
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.dqc, name), arguments, test_utils="test_faketensor")
        assert set(results.values()) == {"SUCCESS"}
