"""The CUDA backends without a GPU: on stand-ins that enforce CUDA's rules, and on fake CUDA tensors."""

import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

from dqc.backends import BACKENDS, scale_tiles, torch_cuda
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


def test_weight_scales_are_swizzled_once_for_each_write_and_go_with_their_weight(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", strict_block_scaled_mm)
    swizzle, copies = scale_tiles.swizzle, []
    monkeypatch.setattr(scale_tiles, "swizzle", lambda scales: copies.append(weakref.ref(s := swizzle(scales))) or s)
    layer, other = (quantized(torch.nn.Linear(64, 32, bias=False).bfloat16(), "nvfp4") for _ in range(2))
    layer.backend, x = "block_scaled_mm", torch.randn(5, 64).bfloat16()
    assert torch.equal(layer(x), layer(x))
    assert len(copies) == 1
    layer.load_state_dict(other.state_dict())
    assert relative_error(layer(x), other(x)) < 0.01
    assert len(copies) == 2
    layer.weight_scale.data = layer.weight_scale.clone()  # As offloading does.
    assert [copy() for copy in copies] == [None, None]


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize(("backend", "name"), CASES + BLOCK_SCALED)
def test_torchs_own_shape_checks_pass_on_fake_cuda_tensors(monkeypatch, backend, name):
    operator = torch_cuda._block_scaled_mm

    def described_truly(*operands):
        described, made = operator(*operands), operator._init_fn(*operands)
        assert (described.shape, described.stride(), described.dtype) == (made.shape, made.stride(), made.dtype)
        return made

    monkeypatch.setattr(torch_cuda, "_block_scaled_mm", described_truly)
    spec = SPECS[name]
    with FakeTensorMode():
        for rows, channels, columns in SHAPES:
            x = torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda")
            weight = spec.weights.empty(channels, columns, "cuda")
            result = BACKENDS[backend].linear(x, spec.activations, weight, x.new_empty(channels))
            assert (result.shape, result.dtype, result.device) == ((rows, channels), x.dtype, x.device)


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
