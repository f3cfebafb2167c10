"""Generated kernels, run in Triton's interpreter, against eager torch followed by the reference quantizer."""

import random

import pytest
import torch
import triton.language as tl
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from triton.runtime import interpreter

from dqc.compile.passes import GraphPasses
from dqc.kernels.fusion.rewrite import fuse_quantizers
from dqc.kernels.gpu import quantize  # noqa: F401  # It registers the operators that get fused.
from dqc.quant_methods import spec_for
from dqc.quant_methods.rotation import rotate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEMES = {method: spec_for(method).activations for method in ("int8", "fp8")}
HALF = torch.float16


@pytest.fixture(autouse=True)
def _bf16_rounds_to_nearest(monkeypatch):
    """As on a card. The interpreter's own cast truncates."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def mended(builder, source, to):
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, to)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), to.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "cast_impl", mended)


def randn(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def fused_graph(function, inputs, consume):
    graph = make_fx(
        lambda *given: consume(function(*given).flatten(0, -2)), select_decomp_table(), tracing_mode="fake"
    )(*inputs)
    GraphPasses((fuse_quantizers,))(graph.graph)
    graph.recompile()
    return graph, [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def quantizer(scheme):
    return lambda rows: torch.ops.dqc.triton_quantize(rows, scheme.element, "fp32", 0, scheme.rotation)


def check(function, inputs, method):
    """Hold the result to the reference's, and return the operators that are left."""
    scheme = SCHEMES[method]
    graph, operators = fused_graph(function, inputs, quantizer(scheme))
    codes, scales = graph(*inputs)
    expected = scheme.quantize(function(*inputs).flatten(0, -2))
    torch.testing.assert_close(scales, expected.scales, rtol=1e-3, atol=0)
    steps = codes.view(torch.int8).int() - expected.codes.view(torch.int8).int()
    is_zero = (codes.float() == 0) & (expected.codes.float() == 0)
    assert steps.masked_fill_(is_zero, 0).abs().max() <= 1
    assert steps.count_nonzero() <= max(steps.numel() / 1000, 1)
    return operators


def modulated_norm(text, image, modulation):
    scale, shift = modulation[:, None].chunk(2, -1)
    joined = torch.cat([text, image], 1)
    return F.layer_norm(joined, joined.shape[-1:], eps=1e-6) * (1 + scale) + shift


def norm_in_fp32(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight, bias).type_as(x)


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * weight


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


PRODUCERS = {
    "FLUX's modulated norm": (modulated_norm, [(2, 2, 768), (2, 3, 768), (2, 1536)]),
    "FLUX's GELU beside attention": (
        lambda attention, x: torch.cat([attention, F.gelu(x, approximate="tanh")], 2),
        [(1, 5, 256), (1, 5, 1280)],
    ),
    "Wan's norm": (lambda x, w, b: norm_in_fp32(x, w.float(), b.float()), [(2, 3, 320), (320,), (320,)]),
    "RMS norm": (rms_norm, [(7, 100), (100,)]),
    "SwiGLU": (gated(F.silu), [(2, 3, 512)]),
    "GEGLU": (gated(F.gelu), [(2, 2, 2, 128)]),
    "a gated residual that saturates": (
        lambda x, gate, y: (x + gate.sigmoid() * y).clamp(-1.5, 2),
        [(2, 3, 64), (2, 3, 1), (2, 3, 64)],
    ),
}


@pytest.mark.parametrize("method", SCHEMES)
@pytest.mark.parametrize("name", PRODUCERS)
def test_a_producer_becomes_one_kernel_with_the_references_codes(name, method):
    function, shapes = PRODUCERS[name]
    operators = check(function, [randn(*shape) for shape in shapes], method)
    views = ("view", "reshape", "split", "slice", "unsqueeze", "getitem")
    assert [name for name in operators if not any(view in name for view in views)] == ["dqc.fused_quantize.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", list(PRODUCERS)[:2])
def test_it_rounds_where_eager_does_in_every_dtype(name, dtype):
    function, shapes = PRODUCERS[name]
    check(function, [randn(*shape, dtype=dtype) for shape in shapes], "int8")


def test_a_weight_only_layers_rotation_is_fused_too():
    x = randn(3, 768)
    graph, operators = fused_graph(F.silu, [x], lambda rows: torch.ops.dqc.triton_rotate(rows, 256))
    assert operators[-1] == "dqc.fused_rotate.default"
    torch.testing.assert_close(graph(x), rotate(F.silu(x), 256).to(HALF))


@pytest.mark.parametrize("method", SCHEMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_inf_poison_their_own_row_only(method):
    x = randn(4, 96)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    graph, _ = fused_graph(lambda x: (2 * x).clamp_min(-9), [x], quantizer(SCHEMES[method]))
    assert graph(x)[1].isnan().flatten().tolist() == [False, True, True, False]


LEFT_ALONE = {
    "nothing to fuse": (lambda x: x, [(2, 3, 64)]),
    "a function that it does not know, in FP32": (lambda x: (x.float().sin() * 2).half(), [(2, 3, 64)]),
    "a tanh of its own": (lambda x: (x * 1e-3).tanh(), [(2, 3, 64)]),
    "a seam inside a rotation's group": (lambda x, y: torch.cat([x, F.silu(y)], -1), [(3, 24), (3, 40)]),
    "too many parts": (lambda x: torch.cat([x * n for n in range(1, 8)], -1), [(3, 64)]),
    "columns that are not adjacent": (lambda x: x.mT * 2, [(2, 64, 3)]),
    "a table for each token": (lambda x, table: x + table, [(2, 2, 64), (2, 64)]),
    "a mean over the tokens": (lambda x: x.mean(1, keepdim=True), [(2, 3, 64)]),
    "an unbiased variance": (lambda x: torch.var_mean(x.float(), -1, keepdim=True)[0] * x.float().cos(), [(3, 64)]),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_cannot_be_fused_with_gain_keeps_the_plain_quantizer(name):
    function, shapes = LEFT_ALONE[name]
    assert "dqc.triton_quantize.default" in check(function, [randn(*shape) for shape in shapes], "int8")


def test_a_value_that_another_layer_needs_is_not_computed_twice():
    def with_lora(rows):
        return *quantizer(SCHEMES["fp8"])(rows), rows @ rows.T

    assert "dqc.fused_quantize.default" not in fused_graph(F.silu, [randn(3, 64)], with_lora)[1]


def random_producer(seed):
    """Samples and tokens are often equal, so that mixing them up would go unseen by every check of shapes."""
    choose = random.Random(seed).choice
    samples, tokens, columns = choose([1, 2, 3]), choose([1, 2, 3]), choose([16, 48, 100, 576])
    shapes, moves = [(samples, tokens, columns)], []
    for _ in range(choose([2, 3, 5])):
        lead = choose([(samples, tokens), (samples, 1), (1, tokens), (tokens,), (1, 1), ()])
        shapes.append((*lead, choose([columns, columns, 1])))
        moves.append(choose([torch.add, torch.sub, torch.mul, lambda x, y: x * y.sigmoid()]))
        moves.append(choose([F.silu, F.gelu, torch.sin, torch.neg, lambda x: F.layer_norm(x, (columns,))]))
    ending = choose([lambda x, y: x, lambda x, y: torch.cat([y, x], 1), lambda x, y: torch.cat([x, y], 2) * 3])

    def function(first, *others):
        x = first
        for other, binary, unary in zip(others, moves[::2], moves[1::2], strict=True):
            x = unary(binary(x, other))
        return ending(x, first)

    return function, [randn(*shape, dtype=torch.float32) for shape in shapes]


def test_random_producers_keep_their_results():
    operators = [check(*random_producer(seed), "int8") for seed in range(16)]
    assert sum("dqc.fused_quantize.default" in own for own in operators) >= 5
