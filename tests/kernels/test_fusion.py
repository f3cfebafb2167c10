"""Generated kernels, executed as PTX, and their twins, against eager torch followed by the reference quantizer."""

import itertools
import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from dqc.compile.passes import GraphPasses
from dqc.errors import RunError
from dqc.kernels import probation
from dqc.kernels.fusion import check, kernel
from dqc.kernels.fusion.rewrite import fuse_quantizers
from dqc.kernels.gpu import quantize
from dqc.kernels.swizzle import swizzle
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.weight import input_scheme
from tests.support.models import SPECS
from tests.support.ptx import executing_ptx
from tests.support.simulated_card import simulated_card

SCHEMES = {name: spec.activations for name, spec in SPECS.items() if spec.activations}
SCHEMES["nvfp4-static"] = input_scheme(
    replace(SPECS["nvfp4"], static_activations=True), {"input_scale": torch.full((1, 1), 0.002)}
)
FUSED = "dqc.fused_quantize.default"
slow, sweep = pytest.mark.slow, pytest.mark.sweep


@pytest.fixture(autouse=True)
def _no_kernel_has_been_checked(monkeypatch):
    monkeypatch.setattr(check, "_verdicts", {})


@pytest.fixture
def twins(monkeypatch):
    """Fused operators run in plain torch, which tests the rewrite and compiles nothing."""
    monkeypatch.setattr(check, "is_sound", lambda *arguments: False)
    monkeypatch.setattr(quantize, "_plan_for", lambda *arguments, **options: (None, None))


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def fused_graph(function, inputs, consume):
    """`function` gives the quantizer's input, or a tuple that begins with it."""

    def whole(*given):
        rows, *others = tree_leaves(function(*given))
        return consume(rows.flatten(0, -2)), *others

    graph = make_fx(whole, select_decomp_table(), tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    GraphPasses((fuse_quantizers,))(graph.graph)
    graph.graph.lint()
    graph.recompile()
    return graph, [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def quantizer(method, operator=torch.ops.dqc.triton_quantize):
    return lambda rows: operator(rows, *quantize._flatten(SCHEMES[method]))


def signed_codes(codes, element):
    """Neighbouring values are one apart, and both zeros are 0."""
    if element == "int8":
        return codes.int()
    raw = codes.view(torch.uint8).int()
    raw, sign = (torch.stack((raw & 15, raw >> 4), -1), 8) if element == "e2m1" else (raw, 128)
    return torch.where(raw < sign, raw, sign - raw)


def assert_few_differ(actual, expected):
    assert (actual != expected).sum() <= max(actual.numel() / 1000, 1)


def hold_to_eager(function, inputs, method, swizzled=False):
    """Returns the operators that are left in the graph."""
    scheme = SCHEMES[method]
    operator = torch.ops.dqc.triton_quantize_swizzled if swizzled else torch.ops.dqc.triton_quantize
    graph, operators = fused_graph(function, inputs, quantizer(method, operator))
    (codes, scales, *outer_scales), *others = graph(*inputs)
    rows, *expected_others = tree_leaves(function(*inputs))
    expected = scheme.quantize(rows.flatten(0, -2))
    if scales.dtype == torch.float32:
        torch.testing.assert_close(scales, expected.scales, rtol=1e-3, atol=0)
    else:
        assert_few_differ(
            scales.view(torch.uint8), swizzle(expected.scales) if swizzled else expected.scales.view(torch.uint8)
        )
    torch.testing.assert_close(outer_scales, quantize.tensors_of(expected)[2:], rtol=1e-3, atol=0)
    actual_codes, expected_codes = (signed_codes(side, scheme.element) for side in (codes, expected.codes))
    assert (actual_codes - expected_codes).abs().max() <= 1
    assert_few_differ(actual_codes, expected_codes)
    torch.testing.assert_close(others, expected_others)
    return operators


def execute(card, name, method, dtype=torch.bfloat16, swizzled=False):
    function, shapes = PRODUCERS[name]
    with executing_ptx(card) as launches:
        hold_to_eager(function, [randn(*shape, dtype=dtype) for shape in shapes], method, swizzled)
    assert [launch.name for launch in launches] == ["fused_quantize"] * 2  # The check's, and then the call's.


def modulated_norm(text, image, modulation):
    scale, shift = modulation[:, None].chunk(2, -1)
    joined = torch.cat([text, image], 1)
    return F.layer_norm(joined, joined.shape[-1:], eps=1e-6) * (1 + scale) + shift


def norm_in_fp32(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight, bias).type_as(x)


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * weight


def residual_and_norm(x, update, gate):
    """As in Wan. The sum is needed again, by a reader that comes before the quantizer."""
    total = (x.float() + update * gate.float()).type_as(x)
    doubled = total * 2
    return F.layer_norm(total.float(), x.shape[-1:]).type_as(x), total, doubled


def rescaled_gelu(sums, row_scales, bias):
    """As after an NVFP4 matmul."""
    return F.gelu((sums * row_scales.float() + bias).type_as(sums), approximate="tanh")


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


NORM, GELU, RESIDUAL = "FLUX's modulated norm", "FLUX's GELU beside attention", "Wan's residual and norm"
PRODUCERS = {
    NORM: (modulated_norm, [(2, 2, 768), (2, 3, 768), (2, 1536)]),
    GELU: (
        lambda attention, x: torch.cat([attention, F.gelu(x, approximate="tanh")], 2),
        [(1, 5, 256), (1, 5, 1280)],
    ),
    "Wan's norm": (lambda x, w, b: norm_in_fp32(x, w.float(), b.float()), [(2, 3, 320), (320,), (320,)]),
    RESIDUAL: (residual_and_norm, [(2, 3, 640), (2, 3, 640), (2, 1, 640)]),
    "GELU of rescaled sums": (rescaled_gelu, [(6, 576), (6, 1), (576,)]),
    "RMS norm": (rms_norm, [(7, 100), (100,)]),
    "SwiGLU": (gated(F.silu), [(2, 3, 512)]),
    "GEGLU": (gated(F.gelu), [(2, 2, 2, 128)]),
    "a gated residual that saturates": (
        lambda x, gate, y: (x + gate.sigmoid() * y).clamp(-1.5, 2),
        [(2, 3, 64), (2, 3, 1), (2, 3, 64)],
    ),
}


@pytest.mark.oldest
@pytest.mark.usefixtures("twins")
@pytest.mark.parametrize("name", PRODUCERS)
def test_a_producer_becomes_one_operator_whose_twin_gives_eagers_codes(name):
    function, shapes = PRODUCERS[name]
    operators = hold_to_eager(function, [randn(*shape) for shape in shapes], "int8")
    views = ("view", "reshape", "split", "slice", "unsqueeze", "getitem")
    computing = [operator for operator in operators if not any(view in operator for view in views)]
    assert computing[0] == FUSED
    assert len(computing) == 1 or name == RESIDUAL
    assert "aten.add.Tensor" not in computing


def kernel_cases():
    """`make test` has one case for each of two cards, and CI each producer once more."""
    quick = [(89, NORM, "fp8"), (90, RESIDUAL, "int8")]
    in_ci = [(89, GELU, "fp8"), (89, NORM, "int8"), *((90, name, "fp8") for name in PRODUCERS)]
    for case in itertools.product((89, 90, 100, 120), PRODUCERS, ("fp8", "int8")):
        yield pytest.param(*case, marks=() if case in quick else slow if case in in_ci else sweep)


@pytest.mark.parametrize(("card", "name", "method"), list(kernel_cases()))
def test_the_kernel_passes_its_check_and_gives_eagers_codes(card, name, method):
    execute(card, name, method)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", [pytest.param(NORM, marks=slow), pytest.param(GELU, marks=sweep)])
def test_it_rounds_where_eager_does_in_every_dtype(name, dtype):
    execute(90, name, "int8", dtype)


@pytest.mark.parametrize(
    ("card", "name", "method", "swizzled"),
    [
        (120, "GELU of rescaled sums", "nvfp4", True),
        pytest.param(100, GELU, "mxfp8", True, marks=slow),
        pytest.param(120, "RMS norm", "nvfp4-static", True, marks=slow),
        pytest.param(90, NORM, "fp8-block", False, marks=slow),
        *(
            pytest.param(card, name, method, card >= 100, marks=sweep)
            for card in (89, 90, 100, 120)
            for name in (NORM, RESIDUAL)
            for method in ("mxfp8", "mxfp4", "nvfp4")
        ),
    ],
)
def test_block_formats_are_fused_too_with_their_scales_as_cublas_reads_them(card, name, method, swizzled):
    execute(card, name, method, swizzled=swizzled)


@pytest.mark.parametrize("method", ["nvfp4", pytest.param("mxfp8", marks=slow)])
def test_the_plain_quantizer_swizzles_more_than_one_tile_and_zeroes_the_padding(method):
    x = randn(131, 160)
    with executing_ptx(120):
        codes, tiles, *_ = quantize.quantize_swizzled(x, SCHEMES[method])
    expected = SCHEMES[method].quantize(x)
    assert torch.equal(codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(tiles, swizzle(expected.scales))


@slow
def test_an_emulated_layers_rounded_values_are_fused_too():
    x = randn(6, 256)
    graph, _ = fused_graph(F.silu, [x], quantizer("nvfp4", torch.ops.dqc.triton_fake_quantize))
    with executing_ptx(89) as launches:
        assert_few_differ(graph(x)[0], SCHEMES["nvfp4"].fake_quantize(F.silu(x)).bfloat16())
    assert [launch.name for launch in launches] == ["fused_quantize"] * 2


@slow
def test_a_weight_only_layers_rotation_is_fused_too():
    x = randn(3, 768, dtype=torch.float16)
    graph, _ = fused_graph(F.silu, [x], lambda rows: torch.ops.dqc.triton_rotate(rows, 256))
    with executing_ptx(89) as launches:
        torch.testing.assert_close(graph(x)[0], rotate(F.silu(x), 256).half(), rtol=1e-3, atol=1e-4)
    assert [launch.name for launch in launches] == ["fused_rotate"] * 2


@slow
@pytest.mark.parametrize("method", ["fp8", "int8"])
def test_nan_and_inf_poison_their_own_row_only(method):
    x = randn(4, 96)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    graph, _ = fused_graph(lambda x: (2 * x).clamp_min(-9), [x], quantizer(method))
    with executing_ptx(90) as launches:
        (_, scales), *_ = graph(x)
    assert launches[-1].name == "fused_quantize"
    assert scales.isnan().flatten().tolist() == [False, True, True, False]


def norm_inputs():
    return [randn(*shape) for shape in PRODUCERS[NORM][1]]


def assert_runs_unfused_with_one_warning(caplog, reason, card=89, **options):
    with executing_ptx(card, **options) as launches:
        for _ in range(2):
            launches.clear()
            assert FUSED in hold_to_eager(modulated_norm, norm_inputs(), "fp8")
    assert [launch.name for launch in launches] == ["_quantize"]
    (warning,) = (record.getMessage() for record in caplog.records if record.name == check.logger.name)
    assert reason in warning
    assert "runs unfused" in warning


@slow
def test_a_kernel_whose_products_and_sums_are_contracted_fails_its_check(monkeypatch, caplog):
    monkeypatch.setitem(kernel.OPTIONS, "enable_fp_fusion", True)
    assert_runs_unfused_with_one_warning(caplog, "differ from the twin's", card=90)


@pytest.mark.parametrize(
    ("instruction", "reason"),
    [("rcp.approx.ftz.f32", "differ from the twin's"), ("neg.f32", "off by more than one step")],
)
def test_a_kernel_with_wrong_machine_code_fails_its_check(caplog, instruction, reason):
    assert_runs_unfused_with_one_warning(caplog, reason, edit=lambda ptx: re.sub(r"rsqrt\.\S+", instruction, ptx))


@pytest.mark.parametrize("sound_launches", [0, 1], ids=["in its check", "after its check"])
def test_a_kernel_that_raises_runs_unfused(caplog, sound_launches):
    count = itertools.count()

    def before_launch(name, arguments):
        if name == "fused_quantize" and next(count) >= sound_launches:
            raise RuntimeError("too many resources requested for launch")

    assert_runs_unfused_with_one_warning(caplog, "too many resources", before_launch=before_launch)


def test_a_lack_of_memory_is_not_held_against_the_kernel():
    def before_launch(name, arguments):
        raise torch.OutOfMemoryError

    with executing_ptx(89, before_launch=before_launch), pytest.raises(torch.OutOfMemoryError):
        hold_to_eager(modulated_norm, norm_inputs(), "fp8")
    execute(89, NORM, "fp8")


def fused_call():
    """The arguments of `check.run` for a norm."""
    inputs, calls = norm_inputs(), []
    graph, _ = fused_graph(modulated_norm, inputs, quantizer("fp8"))
    with mock.patch.object(check, "run", lambda *call: calls.append(call) or kernel.empty_outputs(*call)[0]):
        graph(*inputs)
    return calls[0]


def test_a_kernel_that_poisons_the_card_costs_one_start(monkeypatch, tmp_path, caplog):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def poison(*arguments):
        first_start.setattr(torch.accelerator, "synchronize", fail)
        fail()

    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    program, ending, inputs, _ = fused_call()
    with simulated_card((8, 9), triton=True) as card:
        inputs = [x.cuda() for x in inputs]
        with monkeypatch.context() as first_start:
            first_start.setattr(kernel, "run", poison)
            with pytest.raises(RunError, match="Start again"):
                check.run(program, ending, inputs, None)
        check.run(program, ending, inputs, None)
    assert card.launches == {"_quantize": 1}
    assert probation.UNFINISHED in caplog.text


def test_no_check_runs_while_a_cuda_graph_is_captured(monkeypatch, tmp_path):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    program, ending, inputs, _ = fused_call()
    with simulated_card((8, 9), triton=True) as card:
        inputs = [x.cuda() for x in inputs]
        card.syncs.clear()
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            check.run(program, ending, inputs, None)
        assert not card.syncs
        check.run(program, ending, inputs, None)
    assert card.launches == {"_quantize": 1, "fused_quantize": 2}


LEFT_ALONE = {
    "nothing to fuse": (lambda x: x, [(2, 3, 64)]),
    "a function that it does not know, in FP32": (lambda x: (x.float().sin() * 2).type_as(x), [(2, 3, 64)]),
    "a tanh of its own": (lambda x: (x * 1e-3).tanh(), [(2, 3, 64)]),
    "a seam inside a rotation's group": (lambda x, y: torch.cat([x, F.silu(y)], -1), [(3, 24), (3, 40)]),
    "too many parts": (lambda x: torch.cat([x * n for n in range(1, 8)], -1), [(3, 64)]),
    "columns that are not adjacent": (lambda x: x.mT * 2, [(2, 64, 3)]),
    "a table for each token": (lambda x, table: x + table, [(2, 2, 64), (2, 64)]),
    "a transposed scale": (lambda x, scale: (x.float() * scale.T).cos(), [(3, 64), (64, 1)]),
    "a mean over the tokens": (lambda x: x.mean(1, keepdim=True), [(2, 3, 64)]),
    "an unbiased variance": (lambda x: torch.var_mean(x.float(), -1, keepdim=True)[0] * x.float().cos(), [(3, 64)]),
}


@pytest.mark.oldest
@pytest.mark.usefixtures("twins")
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_cannot_be_fused_with_gain_keeps_the_plain_quantizer(name):
    function, shapes = LEFT_ALONE[name]
    assert "dqc.triton_quantize.default" in hold_to_eager(function, [randn(*shape) for shape in shapes], "int8")


@pytest.mark.usefixtures("twins")
def test_a_value_that_another_layer_needs_is_not_computed_twice():
    def with_lora(x):
        rows = F.silu(x)
        return rows, rows.float() @ rows.float().T

    operators = hold_to_eager(with_lora, [randn(3, 64)], "fp8")
    assert FUSED in operators
    assert not any("exp" in operator or "sigmoid" in operator for operator in operators)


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
    needed_again = choose([slice(0), slice(1), slice(-1, None), slice(None)])

    def function(first, *others):
        x, steps = first, []
        for other, binary, unary in zip(others, moves[::2], moves[1::2], strict=True):
            x = unary(binary(x, other))
            steps.append(x)
        return ending(x, first), *steps[needed_again]

    return function, [randn(*shape, dtype=torch.float32) for shape in shapes]


@pytest.mark.usefixtures("twins")
def test_random_producers_keep_their_results():
    graphs = [hold_to_eager(*random_producer(seed), "int8") for seed in range(16)]
    assert sum(FUSED in operators for operators in graphs) >= 5


@sweep
def test_random_producers_keep_their_results_as_kernels(caplog):
    with executing_ptx(90) as launches:
        for seed in range(32):
            hold_to_eager(*random_producer(seed), "int8")
    assert sum(launch.name == "fused_quantize" for launch in launches) >= 20
    assert "unfused" not in caplog.text
