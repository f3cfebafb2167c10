"""The CUDA backends without a GPU: on stand-ins that enforce CUDA's rules, and on fake CUDA tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from dqc.backends import BACKENDS, torch_cuda
from tests.support.cuda_matmuls import strict_block_scaled_mm, strict_int_mm, strict_scaled_mm
from tests.support.models import SPECS, quantized, relative_error

SHAPES = [(1, 1, 1), (1, 48, 64), (16, 33, 50), (17, 64, 7), (40, 32, 32)]
CASES = [("scaled_mm", "fp8"), ("scaled_mm", "fp8-tensor"), ("int_mm", "int8"), *(("dequantized", s) for s in SPECS)]
BLOCK_SCALED = [("block_scaled_mm", name) for name in ("mxfp8", "mxfp4", "nvfp4")]


@pytest.mark.parametrize(("backend", "name"), BLOCK_SCALED)
def test_block_scales_are_laid_out_as_cublas_reads_them(monkeypatch, backend, name):
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", strict_block_scaled_mm)
    spec = SPECS[name]
    for rows, channels, columns in (*SHAPES, (200, 150, 300)):
        x, weight = (torch.randn(count, columns) * torch.randn(count, 1).exp() for count in (rows, channels))
        operands = x.bfloat16(), spec.activations, spec.weights.quantize(weight), torch.randn(channels).bfloat16()
        assert relative_error(*(BACKENDS[b].linear(*operands) for b in (backend, "reference"))) < 0.01


@pytest.mark.parametrize(("backend", "name"), CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_shape_is_padded_to_the_rules_and_gives_the_reference(monkeypatch, backend, name, dtype):
    monkeypatch.setattr(torch, "_scaled_mm", strict_scaled_mm)
    monkeypatch.setattr(torch, "_int_mm", strict_int_mm)
    spec = SPECS[name]
    for rows, channels, columns in SHAPES:
        x, weight = torch.randn(columns, rows).T.to(dtype), spec.weights.quantize(torch.randn(channels, columns))
        for bias in (None, torch.randn(channels).to(dtype)):
            actual, expected = (BACKENDS[b].linear(x, spec.activations, weight, bias) for b in (backend, "reference"))
            assert (actual.shape, actual.dtype) == (expected.shape, dtype)
            assert relative_error(actual, expected) < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("name", ["fp8", "fp8-tensor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_fast_fp8_backend_accumulates_fast_and_lets_torch_scale_the_output(monkeypatch, name, dtype):
    backend, spec, asked = BACKENDS["triton_scaled_mm"], SPECS[name], []
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda *given, **keys: asked.append(keys) or strict_scaled_mm(*given, **keys)
    )
    monkeypatch.setattr(type(backend), "quantize", lambda self, x, scheme: scheme.quantize(x))
    for rows, channels, columns in SHAPES:
        x, weight = torch.randn(rows, columns).to(dtype), spec.weights.quantize(torch.randn(channels, columns))
        for bias in (None, torch.randn(channels).to(dtype)):
            actual, expected = (b.linear(x, spec.activations, weight, bias) for b in (backend, BACKENDS["reference"]))
            assert relative_error(actual, expected) < max(2 * torch.finfo(dtype).eps, 1e-5)
    assert all(keys == {"out_dtype": dtype, "use_fast_accum": True} for keys in asked)


@pytest.mark.parametrize("shape", [(1, 128, 128), (6, 384, 640), (8, 256, 512)], ids=str)
def test_block_fp8_scales_are_laid_out_as_cublas_reads_them(monkeypatch, shape):
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", strict_block_scaled_mm)
    (rows, channels, columns), spec = shape, SPECS["fp8-block"]
    x, weight = (torch.randn(count, columns) * torch.randn(columns).exp() for count in (rows, channels))
    operands = x.bfloat16(), spec.activations, spec.weights.quantize(weight), torch.randn(channels).bfloat16()
    assert relative_error(*(BACKENDS[name].linear(*operands) for name in ("block_fp8_mm", "reference"))) < 0.01


def write_through_data(layer, state):
    for name, tensor in layer.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[name])


def swap_storage(layer, state):
    for name, tensor in layer.state_dict(keep_vars=True).items():
        tensor.data = state[name].clone()


WRITES = {
    "load_state_dict": lambda layer, state: layer.load_state_dict(state),
    "assignment": lambda layer, state: layer.load_state_dict(state, assign=True),
    "a write that counts no version": write_through_data,
    "offloading": swap_storage,
}


@pytest.mark.parametrize("write", WRITES)
def test_swizzled_weight_scales_follow_every_write_in_eager_mode_and_in_a_graph(monkeypatch, write):
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", strict_block_scaled_mm)
    layer, other = torch.nn.Linear(64, 32).bfloat16(), torch.nn.Linear(64, 32).bfloat16()
    other.weight *= 10 * torch.rand(32, 1)
    layer, other = quantized(layer, "nvfp4"), quantized(other, "nvfp4")
    layer.backend, x = "block_scaled_mm", torch.randn(5, 64).bfloat16()
    calls = layer, torch.compile(layer, backend="eager", fullgraph=True)
    assert all(relative_error(call(x), other(x)) > 0.5 for call in calls)
    WRITES[write](layer, other.state_dict())
    assert all(relative_error(call(x), other(x)) < 0.01 for call in calls)


def scale_shapes_asked_for(monkeypatch, name, scaled_mm=strict_scaled_mm):
    """Hold both FP8 backends to the reference, and return the shapes of the left scales that torch accepted."""
    shapes = set()

    def recording(left, right, left_scales, *others, **options):
        result = scaled_mm(left, right, left_scales, *others, **options)
        shapes.add(tuple(left_scales.shape))
        return result

    monkeypatch.setattr(torch, "_scaled_mm", recording)
    monkeypatch.setattr(type(BACKENDS["triton_scaled_mm"]), "quantize", lambda self, x, scheme: scheme.quantize(x))
    spec, x = SPECS[name], (torch.randn(16, 50) * torch.randn(16, 1).exp()).bfloat16()
    operands = x, spec.activations, spec.weights.quantize(torch.randn(33, 50)), torch.randn(33).bfloat16()
    expected = BACKENDS["reference"].linear(*operands)
    for backend in ("scaled_mm", "triton_scaled_mm"):
        assert relative_error(BACKENDS[backend].linear(*operands), expected) < 0.01
    return shapes


@pytest.mark.parametrize("has_kernel", [False, True])
def test_windows_takes_one_scale_and_a_rescale_unless_it_has_a_row_wise_kernel(monkeypatch, request, has_kernel):
    def scaled_mm(left, right, left_scales, *others, **options):
        if left_scales.numel() > 1 and not has_kernel:
            raise RuntimeError("Rowwise scaling is not currently supported on your device")
        return strict_scaled_mm(left, right, left_scales, *others, **options)

    monkeypatch.setattr(torch_cuda, "_IS_WINDOWS", True)
    request.addfinalizer(torch_cuda._has_row_wise_kernel.cache_clear)
    assert scale_shapes_asked_for(monkeypatch, "fp8", scaled_mm) == {(16, 1) if has_kernel else ()}


@pytest.mark.oldest
@pytest.mark.parametrize("capability", [(8, 9), (9, 0)])
def test_sm89_avoids_the_row_wise_kernel_of_a_torch_that_ignores_the_stream(monkeypatch, capability):
    monkeypatch.setattr("dqc.backends.hardware.cuda_capability", lambda device: capability)
    is_faulty = capability == (8, 9) and torch.__version__.startswith("2.11.")
    assert scale_shapes_asked_for(monkeypatch, "fp8") == {() if is_faulty else (16, 1)}
    assert scale_shapes_asked_for(monkeypatch, "fp8-tensor") == {(1, 1)}


@pytest.mark.oldest
@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize(("backend", "name"), CASES + BLOCK_SCALED)
def test_torchs_own_shape_checks_pass_on_fake_cuda_tensors(monkeypatch, backend, name):
    operator = torch_cuda._block_scaled_mm

    def described_truly(*operands):
        described, made = operator(*operands), operator._init_fn(*operands)
        assert (described.shape, described.stride(), described.dtype) == (made.shape, made.stride(), made.dtype)
        return made

    monkeypatch.setattr(torch_cuda, "_block_scaled_mm", described_truly)
    monkeypatch.setattr("dqc.backends.hardware.cuda_capability", lambda device: (10, 0))
    spec = SPECS[name]
    with FakeTensorMode():
        for rows, channels, columns in SHAPES:
            x = torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda")
            weight = spec.weights.empty(channels, columns, "cuda")
            result = BACKENDS[backend].linear(x, spec.activations, weight, x.new_empty(channels))
            assert (result.shape, result.dtype, result.device) == ((rows, channels), x.dtype, x.device)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("backend", "name"), CASES[:3] + BLOCK_SCALED + [("dequantized", "mxfp4"), ("block_fp8_mm", "fp8-block")]
)
def test_the_compiler_traces_each_whole_and_once_for_any_long_input(backend, name):
    spec, graphs = SPECS[name], []
    weight, bias = spec.weights.empty(256, 512, "meta"), torch.empty(256, dtype=torch.bfloat16, device="meta")

    def layer(rows):
        return BACKENDS[backend].linear(rows, spec.activations, weight, bias)

    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for rows in (200, 77, 4608, 1025):
        x = bias.new_empty(rows, 512)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        assert compiled(x).shape == (rows, 256)
    assert len(graphs) == 1
