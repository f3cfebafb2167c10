"""What ptxas makes of every kernel and tiling, at FLUX's widths, for five generations of card."""

import re

import pytest
import torch

from dqc.backends import BACKENDS, Problem
from tests.support.models import SPECS
from tests.support.ptx.cards import on_cards

pytest.importorskip("triton")
from benchmarks.ahead_of_time import CARDS, compiling_for
from tests.support.machine_code import QUANTIZERS, instructions_a_value

AMPERE_BF16 = r"mma\.sync.*bf16\.bf16"
HOPPER_INT8, HOPPER_FP8 = r"wgmma.*s32\.s8\.s8", r"wgmma.*e4m3\.e4m3"
FP8 = {89: r"mma\.sync.*e4m3\.e4m3", 90: HOPPER_FP8, 100: r"tcgen05\.mma.*kind::f8f6f4", 120: r"mma\.sync.*block_scale"}
# Backend -> card -> the matrix instruction that its matmul must use. Other cards must be refused.
INSTRUCTIONS = {
    "triton_int8": {
        **dict.fromkeys((80, 89, 120), r"mma\.sync.*s32\.s8\.s8"),
        90: HOPPER_INT8,
        100: r"tcgen05\.mma.*kind::i8",
    },
    "triton_fp8": FP8,
    "triton_block_fp8": FP8,
    "persistent_int8": {90: HOPPER_INT8},
    "overlapped_int8": {90: HOPPER_INT8},
    "persistent_fp8": {90: HOPPER_FP8},
    "triton_mx": {100: r"tcgen05\.mma.*kind::mxf.*block_scale", 120: r"mma\.sync.*block_scale"},
    "triton_unpacking": {
        **dict.fromkeys((80, 89, 120), AMPERE_BF16),
        90: rf"wgmma.*bf16\.bf16|{AMPERE_BF16}",
        100: rf"tcgen05\.mma.*kind::f16|{AMPERE_BF16}",
    },
}
EIGHT_BITS = [
    *((backend, "int8") for backend in ("triton_int8", "persistent_int8", "overlapped_int8")),
    *((backend, "fp8") for backend in ("triton_fp8", "persistent_fp8")),
    ("triton_block_fp8", "fp8-block"),
]
MATMULS = [
    *((*case, 512) for case in EIGHT_BITS),
    *(("triton_mx", name, 512) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(("triton_unpacking", name, 512) for name in ("fp8", "mxfp4")),
    *(("triton_unpacking", name, 1) for name in ("int8-weight-only", "nvfp4")),
]


def launches_of(capability, backend, name, rows=512):
    spec, x = SPECS[name], torch.zeros(rows, 3072, dtype=torch.bfloat16)
    with compiling_for(capability, every_tiling=True) as launches:
        BACKENDS[backend].linear(x, spec.activations, spec.weights.empty(256, 3072, "cpu"), x.new_zeros(256))
    return launches


def matmuls_among(launches):
    matmuls = [launch for launch in launches if "ROWS" in launch.constants]
    assert matmuls
    return matmuls


@on_cards(
    "backend name rows",
    MATMULS,
    slow=[(89, "triton_fp8"), (120, "triton_fp8"), (90, "triton_unpacking", "nvfp4")],
    capabilities=CARDS,
)
def test_each_matmul_uses_its_cards_tensor_cores_and_fits_there(capability, backend, name, rows, monkeypatch):
    monkeypatch.setattr("dqc.backends.hardware.cuda_capability", lambda device: divmod(capability, 10))
    is_mixed_on_sm120 = (capability, name) == (120, "mxfp4-floor-mxfp8")
    expected = None if is_mixed_on_sm120 else INSTRUCTIONS[backend].get(capability)
    refusal = BACKENDS[backend].refusal(Problem(SPECS[name], 256, 3072, torch.bfloat16, torch.device("cpu")))
    assert (refusal is None) == (expected is not None)
    if refusal:
        return
    launches = launches_of(capability, backend, name, rows)
    assert max(launch.shared_bytes for launch in launches) <= CARDS[capability].shared_bytes
    for launch in matmuls_among(launches):
        products = set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*", launch.ptx))
        assert products
        assert all(re.match(expected, product) for product in products), products


@on_cards("backend name", EIGHT_BITS, slow=[(90,)], capabilities=[90])
def test_no_tiling_spills_and_the_persistent_kernels_use_tma_and_overlap(capability, backend, name):
    for launch in matmuls_among(launches_of(capability, backend, name)):
        assert launch.spilled_bytes == 0
        assert launch.shared_bytes <= CARDS[capability].shared_bytes
        assert (launch.instructions["UTMALDG"] > 0) == backend.startswith(("persistent", "overlapped"))
        if backend in ("persistent_fp8", "overlapped_int8"):
            # The wait lets one group of matrix instructions run on.
            assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in launch.sass


@on_cards("name columns", QUANTIZERS, slow=[(90, name, 3072) for name in ("fp8", "int8", "nvfp4")], capabilities=[90])
def test_the_quantizer_takes_at_most_30_instructions_a_value(capability, name, columns):
    assert 0 < instructions_a_value(name, columns, capability) <= 30
