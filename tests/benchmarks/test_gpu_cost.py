"""The counts of docs/gpu-cost.md. Each run is a process of its own, since it pretends to have a card."""

import json

import pytest

from tests.support.cli import python

pytestmark = pytest.mark.slow

# A FLUX activation of 4096 + 512 tokens and 3072 channels, at one byte a value, in MB.
UNIT = 4608 * 3072 / 1e6


def count(*flags):
    result = python("-m", "benchmarks.gpu_cost", "--json", "--workers", 1, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    return {(row["block"], row["method"]): row for row in json.loads(result.stdout)["blocks"]}


def test_a_flux_single_block_moves_at_most_530_mb():
    rows = count("--block", "single", "--method", "fp8", "int8", "--card", 90)
    assert list(rows) == [("single", "fp8"), ("single", "int8")]
    # The norm and its codes; Q and K in and out; attention and the MLP, with their codes; the gated residual.
    needed = UNIT * (3 + 8 + 15 + 6)
    for row in rows.values():
        assert needed < row["megabytes"] <= min(1.02 * needed, 530)
        assert (row["launches"], row["spilled_bytes"]) == (12, 0)
        fused = [kernel for kernel in row["kernels"] if kernel["name"] == "dqc fused_quantize"]
        assert [kernel["megabytes"] for kernel in fused] == pytest.approx([3 * UNIT, 15 * UNIT], rel=0.01)
        assert all(5 < kernel["instructions_per_value"] < 40 for kernel in fused)
        assert sum(kernel["is_matmul"] for kernel in row["kernels"]) == 7  # Six layers and attention: no Hadamard.


def test_the_other_blocks_keep_their_counts():
    rows = count("--block", "double", "qwen-image", "wan", "--method", "int8", "--card", 90, "--traffic-only")
    assert [row["launches"] for row in rows.values()] == [34, 39, 30]
    assert [row["megabytes"] for row in rows.values()] == pytest.approx([755, 1095, 12957], rel=0.01)


def test_the_baselines_are_counted_too_and_another_card_is_named():
    rows = count("--block", "single", "--method", "bf16", "torchao-fp8", "--card", 89, "--traffic-only")
    expected = {("single-sm89", "bf16"): 543, ("single-sm89", "torchao-fp8"): 755}
    assert {key: row["megabytes"] for key, row in rows.items()} == pytest.approx(expected, rel=0.01)
