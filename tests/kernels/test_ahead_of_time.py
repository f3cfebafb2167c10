"""Every kernel and tiling, compiled for five generations of card with no GPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import python

pytest.importorskip("triton")
from tests.support.ahead_of_time import SHARED_MEMORY

pytestmark = pytest.mark.slow

# Backend -> card -> the matrix instruction that its matmul must use. Other cards must be refused.
AMPERE_BF16 = r"mma\.sync.*bf16\.bf16"
INSTRUCTIONS = {
    "triton_int8": {
        **dict.fromkeys((80, 89, 120), r"mma\.sync.*s32\.s8\.s8"),
        90: r"wgmma.*s32\.s8\.s8",
        100: r"tcgen05\.mma.*kind::i8",
    },
    "triton_fp8": {
        **dict.fromkeys((89, 120), r"mma\.sync.*e4m3\.e4m3"),
        90: r"wgmma.*e4m3\.e4m3",
        100: r"tcgen05\.mma.*kind::f8f6f4",
    },
    "triton_mx": {100: r"tcgen05\.mma.*kind::mxf.*block_scale", 120: r"mma\.sync.*block_scale"},
    "triton_unpacking": {
        **dict.fromkeys((80, 89, 120), AMPERE_BF16),
        90: rf"wgmma.*bf16\.bf16|{AMPERE_BF16}",
        100: rf"tcgen05\.mma.*kind::f16|{AMPERE_BF16}",
    },
}


@pytest.fixture(scope="module")
def compiled():
    def run(cards):
        result = python("-m", "tests.support.ahead_of_time", *cards, TRITON_INTERPRET="0")
        assert result.returncode == 0, result.stderr[-3000:]
        return [json.loads(line) for line in result.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        return [record for records in pool.map(run, [(80, 89, 90), (100, 120)]) for record in records]


@pytest.mark.parametrize("backend", INSTRUCTIONS)
def test_each_matmul_uses_its_cards_tensor_cores(compiled, backend):
    matmuls = [record for record in compiled if record["backend"] == backend and record["tiling"]]
    assert {record["card"] for record in matmuls} == set(INSTRUCTIONS[backend])
    for record in matmuls:
        assert record["instructions"], record
        assert all(re.match(INSTRUCTIONS[backend][record["card"]], found) for found in record["instructions"]), record


def test_shared_memory_fits(compiled):
    assert [record for record in compiled if record["shared"] > SHARED_MEMORY[record["card"]]] == []


def test_the_quantizer_compiles_for_every_card_even_without_fp8(compiled):
    cards = {record["card"] for record in compiled if record["kernel"] == "_quantize" and record["spec"] == "fp8"}
    assert cards == set(SHARED_MEMORY)


@pytest.fixture(scope="module")
def on_an_h100():
    result = python("-m", "tests.support.machine_code", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_no_tiling_spills_and_the_persistent_kernels_use_tma_and_overlap(on_an_h100):
    matmuls = [record for record in on_an_h100 if "backend" in record]
    assert [record for record in matmuls if record["spilled"] or record["shared"] > SHARED_MEMORY[90]] == []
    assert {r["backend"] for r in matmuls if r["tma"]} == {"persistent_int8", "persistent_fp8", "overlapped_int8"}
    assert {r["overlaps"] for r in matmuls if r["backend"] in ("persistent_fp8", "overlapped_int8")} == {True}


def test_the_quantizer_takes_at_most_30_instructions_a_value(on_an_h100):
    counts = {record["quantizer"]: record["each"] for record in on_an_h100 if "quantizer" in record}
    assert 0 < max(counts.values()) <= 30, counts
