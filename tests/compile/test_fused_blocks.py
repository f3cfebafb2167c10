"""Real blocks through `compile_blocks` and real Inductor, with dqc's GPU kernels executed as PTX."""

import diffusers
import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import dqc
from dqc.backends.choice import forget_choices
from dqc.compile.passes import GraphPasses, pack_interleaved_writes
from dqc.kernels.fusion import check
from tests.support.cli import python
from tests.support.cuda_matmuls import strict_block_scaled_mm
from tests.support.models import flux, relative_error, run_flux
from tests.support.ptx import executing_ptx

slow, sweep = pytest.mark.slow, pytest.mark.sweep


@pytest.fixture(autouse=True)
def _a_new_card(monkeypatch):
    monkeypatch.setattr(check, "_verdicts", {})
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", strict_block_scaled_mm)
    yield
    forget_choices()


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    return diffusers.WanTransformer3DModel(**sizes, num_layers=1).eval().bfloat16()


def run_wan(model, frames, text, batch):
    generator = torch.Generator().manual_seed(1)
    video = torch.randn(batch, 16, frames, 4, 4, generator=generator).bfloat16()
    prompt = torch.randn(batch, text, 32, generator=generator).bfloat16()
    return model(video, torch.full((batch,), 500), prompt, return_dict=False)[0]


BLOCKS = {
    "single": (lambda: flux(0, 2), run_flux, [(5, 3, 2), (2, 4, 3)]),
    "single in BF16": (lambda: flux(0, 2).bfloat16(), run_flux, [(5, 3, 2), (70, 4, 3)]),
    "double": (lambda: flux(1, 0), run_flux, [(5, 3, 1), (4, 6, 1)]),
    "wan": (wan, run_wan, [(2, 5, 2), (3, 7, 3)]),
}


def compiled_and_reference(build, method, backend, **options):
    model, reference = build(), build()
    dqc.quantize(model, method, backend=f"{backend},reference")
    # cuBLAS rounds NVFP4's sums to BF16 before they are scaled, which the reference does not.
    dqc.quantize(reference, method, backend="block_scaled_mm,reference" if method == "nvfp4" else "reference")
    return model, reference, dqc.compile_blocks(model, fullgraph=True, **options)


@pytest.mark.parametrize(
    ("card", "block", "method", "backend", "fused"),
    [
        pytest.param(89, "single", "int8", "triton_int8", 2, marks=slow),
        pytest.param(89, "double", "fp8", "triton_fp8", 6, marks=sweep),
        pytest.param(90, "wan", "int8", "triton_int8", 4, marks=sweep),
        pytest.param(120, "single in BF16", "nvfp4", "triton_block_scaled_mm", 2, marks=sweep),
    ],
)
def test_fused_blocks_give_the_references_result_at_any_size(caplog, card, block, method, backend, fused):
    build, run, sizes = BLOCKS[block]
    with executing_ptx(card) as launches:
        model, reference, stats = compiled_and_reference(build, method, backend)
        _, (code,) = run_and_get_code(run, model, *sizes[0])
        assert code.count("= torch.ops.dqc.fused_quantize") == fused
        for size in sizes:
            expected = run(reference, *size)
            assert relative_error(run(model, *size), expected) < 0.1 * relative_error(run(build(), *size), expected)
    assert stats.graphs == 1
    assert "fused_quantize" in {launch.name for launch in launches}
    assert "unfused" not in caplog.text


@slow
@pytest.mark.parametrize("fallback", [False, True])
def test_a_block_whose_fused_kernels_raise_still_gives_the_references_result(caplog, fallback):
    def before_launch(name, arguments):
        if name == "fused_quantize":
            raise RuntimeError("too many resources requested for launch")

    build, run, (size, _) = BLOCKS["single"]
    with executing_ptx(89, before_launch=before_launch):
        model, reference, stats = compiled_and_reference(build, "int8", "triton_int8", fallback=fallback)
        expected = run(reference, *size)
        assert relative_error(run(model, *size), expected) < 0.1 * relative_error(run(build(), *size), expected)
    assert caplog.text.count("It runs unfused") == 2
    assert not stats.fallbacks


@sweep
def test_a_cached_graph_finds_the_fused_operators_without_the_rewrite():
    result = python("-c", "import torch, dqc.api; torch.ops.dqc.fused_quantize, torch.ops.dqc.fused_rotate")
    assert result.returncode == 0, result.stderr


def interleave(x, first, second):
    out = torch.empty_like(x).fill_(7)
    out[first] = x[first].float() * 3
    out[second] = -x[second].float()
    return out


EVEN, ODD = (..., slice(0, None, 2)), (..., slice(1, None, 2))
WRITES = {
    "even, then odd": (EVEN, ODD, True),
    "odd, then even": (ODD, EVEN, True),
    "even twice": (EVEN, EVEN, False),
    "some of the odd": (EVEN, (..., slice(1, 4, 2)), False),
    "a late start": ((..., slice(2, None, 2)), ODD, False),
    "rows": (slice(0, None, 2), slice(1, None, 2), False),
}


def with_special_values(dtype):
    x = torch.randn(4, 3, 8).to(dtype)
    x[0, 0] = torch.tensor([0.0, -0.0, -0.0, 0.0, torch.inf, -torch.inf, 6e4, 1e-7])
    return x


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_interleaved_writes_are_packed_only_where_they_fill_the_tensor(name, dtype):
    (first, second, fills), x = WRITES[name], with_special_values(dtype)
    function = torch.func.functionalize(lambda x: interleave(x, first, second))
    graph = make_fx(function, select_decomp_table(), tracing_mode="fake")(x)
    pack_interleaved_writes(graph.graph)
    graph.recompile()
    assert ("slice_scatter" not in graph.code) == (fills and dtype != torch.float32)
    assert torch.equal(graph(x).view(torch.uint8), interleave(x, first, second).view(torch.uint8))


@slow
@pytest.mark.oldest
def test_inductor_gives_packed_writes_eagers_bits():
    x, options = with_special_values(torch.bfloat16), {"post_grad_custom_pre_pass": GraphPasses(())}
    with torch._inductor.config.patch(options):
        actual, (code,) = run_and_get_code(torch.compile(lambda x: interleave(x, EVEN, ODD), fullgraph=True), x)
    assert "torch.int32" in code
    assert torch.equal(actual.view(torch.int16), interleave(x, EVEN, ODD).view(torch.int16))
