"""Real blocks through `compile_blocks` and real Inductor, with dqc's GPU kernels in Triton's interpreter."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import dqc
from dqc.backends.choice import forget_choices
from tests.support.cli import python
from tests.support.models import flux, relative_error, run_flux

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu compiles blocks on the card itself")


@pytest.fixture(autouse=True)
def _triton_backends_on_the_cpu(monkeypatch):
    monkeypatch.setattr("dqc.backends.hardware.cuda_capability", lambda device: (8, 9))
    yield
    forget_choices()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "depths", "sizes", "fused"),
    [("int8", (0, 2), [(5, 3, 2), (2, 4, 3)], 2), ("fp8", (1, 0), [(5, 3, 1), (4, 6, 1)], 6)],
)
def test_fused_blocks_give_the_references_result_at_any_size(method, depths, sizes, fused):
    model, reference = flux(*depths), flux(*depths)
    dqc.quantize(model, method, backend=f"triton_{method},reference")
    dqc.quantize(reference, method, backend="reference")
    stats = dqc.compile_blocks(model, fullgraph=True)
    _, (code,) = run_and_get_code(run_flux, model, *sizes[0])
    assert code.count("= torch.ops.dqc.fused_quantize") == fused
    for size in sizes:
        expected = run_flux(reference, *size)
        assert relative_error(run_flux(model, *size), expected) < 0.1 * relative_error(
            run_flux(flux(*depths), *size), expected
        )
    assert stats.graphs == 1


@pytest.mark.slow
def test_a_cached_graph_finds_the_fused_operators_without_the_rewrite():
    result = python("-c", "import torch, dqc.api; torch.ops.dqc.fused_quantize, torch.ops.dqc.fused_rotate")
    assert result.returncode == 0, result.stderr
