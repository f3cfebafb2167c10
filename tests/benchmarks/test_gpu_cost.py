"""Ceilings on the counts of benchmarks.gpu_cost. Each run is a process of its own, since it pretends to have a card."""

import json

import pytest

from tests.support.forks import forked_python

pytestmark = pytest.mark.slow

# A FLUX activation of 4096 + 512 tokens and 3072 channels, at one byte a value, in MB.
UNIT = 4608 * 3072 / 1e6
# The norm and its codes; Q and K in and out; attention and the MLP, with their codes; the gated residual.
NEEDED_BY_SINGLE_BLOCK = UNIT * (3 + 8 + 15 + 6)


def count(*flags):
    result = forked_python("-m", "benchmarks.gpu_cost", "--json", "--workers", 1, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    return {(row["block"], row["method"]): row for row in json.loads(result.stdout)["blocks"]}


def assert_within(row, megabytes, launches):
    """A count that halves has more likely lost sight of some kernels."""
    assert megabytes / 2 < row["megabytes"] <= megabytes
    assert row["launches"] <= launches


def fused_kernels(row):
    return [kernel for kernel in row["kernels"] if kernel["name"] == "dqc fused_quantize"]


@pytest.mark.oldest
def test_a_flux_single_block_moves_at_most_530_mb():
    (row,) = count("--block", "single", "--method", "int8", "--card", 90, "--traffic-only").values()
    assert_within(row, min(1.02 * NEEDED_BY_SINGLE_BLOCK, 530), launches=12)
    assert [kernel["megabytes"] for kernel in fused_kernels(row)] == pytest.approx([3 * UNIT, 15 * UNIT], rel=0.01)
    assert sum(kernel["is_matmul"] for kernel in row["kernels"]) == 7  # Six layers and attention: no Hadamard.


def test_a_flux_single_block_in_nvfp4_moves_at_most_650_mb():
    rows = count("--block", "single", "--method", "nvfp4", "--card", 120, "--traffic-only")
    assert_within(rows["single-sm120", "nvfp4"], 650, launches=19)


def test_wans_block_in_int8_moves_less_than_plain_inductors_in_bf16():
    rows = count("--block", "wan", "--method", "int8", "--card", 90, "--traffic-only")
    assert_within(rows["wan", "int8"], 9200, launches=26)  # That moves 11,864 MB.


@pytest.mark.parametrize(
    ("block", "method", "spilled_bytes", "instructions"),
    [
        ("single", "fp8", 0, 25),
        pytest.param("single", "int8", 0, 40, marks=pytest.mark.sweep),
        pytest.param("wan", "int8", 8, 50, marks=pytest.mark.sweep),
    ],
)
def test_spills_and_a_fused_quantizers_instructions_stay_few(block, method, spilled_bytes, instructions):
    (row,) = count("--block", block, "--method", method, "--card", 90).values()
    assert row["spilled_bytes"] <= spilled_bytes
    assert 5 < max(kernel["instructions_per_value"] for kernel in fused_kernels(row)) < instructions


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("block", "method", "card", "megabytes", "launches"),
    [
        ("double", "int8", 90, 730, 32),
        ("qwen-image", "int8", 90, 1070, 37),
        ("single", "bf16", 89, 545, 12),
        ("single", "torchao-fp8", 89, 675, 12),
    ],
)
def test_the_other_blocks_and_the_baselines_stay_within_their_counts(block, method, card, megabytes, launches):
    (row,) = count("--block", block, "--method", method, "--card", card, "--traffic-only").values()
    assert_within(row, megabytes, launches)
