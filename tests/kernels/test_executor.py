"""The PTX executor itself: other projects' kernels pass, its rounding is torch's, and damaged PTX fails."""

import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.models import relative_error
from tests.support.ptx import Fault, Unsupported, executing_ptx, formats
from tests.support.ptx.cards import on_cards
from tests.support.ptx.instructions.arithmetic import fused_multiply_add

pytest.importorskip("triton")
import triton
import triton.language as tl

from dqc.kernels.gpu.overlapped_matmul import gluon_overlapped_matmul
from dqc.kernels.gpu.scaled_matmul import triton_persistent_matmul, triton_scaled_matmul


class WrongValue(AssertionError):
    pass


def assert_close(actual, expected, tolerance):
    if not relative_error(actual, expected) <= tolerance:
        raise WrongValue(relative_error(actual, expected))


def random_codes(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def torchao_matmul():
    kernel = pytest.importorskip("torchao.prototype.quantized_training.int8_mm")._scaled_int8_mm_kernel.fn
    rows, channels, depth = 130, 72, 400
    left, right = random_codes(rows, depth), random_codes(channels, depth)
    row_scales, channel_scales, out = torch.rand(rows), torch.rand(channels), torch.empty(rows, channels)
    strides = *left.stride(), *right.T.stride(), *out.stride()
    tiling = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
    kernel[(2,)](left, right.T, out, row_scales, channel_scales, rows, channels, depth, *strides, **tiling)
    assert_close(out, left.float() @ right.float().T * row_scales[:, None] * channel_scales, 1e-6)


def sageattention():
    quantizer = pytest.importorskip("sageattention.quant_per_block")
    attention = pytest.importorskip("sageattention.attn_qk_int8_per_block")
    query, key, value = (torch.randn(1, 1, tokens, 64).half() for tokens in (70, 256, 256))
    query_codes, query_scales, key_codes, key_scales = quantizer.per_block_int8(query, key)
    out = attention.forward(query_codes, key_codes, value, query_scales, key_scales)
    assert_close(out, F.scaled_dot_product_attention(query.float(), key.float(), value.float()), 0.02)


@triton.jit
def _sort_softmax_and_sum(x, out, count):
    index = tl.arange(0, 512)
    tl.store(out + index, tl.cumsum(tl.softmax(tl.sort(tl.load(x + index, index < count, -1e30)))), index < 500)


def tritons_library():
    x, out = torch.randn(500), torch.empty(500)
    _sort_softmax_and_sum[(1,)](x, out, len(x))
    assert_close(out, F.pad(x, (12, 0), value=-1e30).sort().values.softmax(0).cumsum(0)[:500], 1e-6)


def matmul_by(launcher):
    def check():
        left, right, scale = random_codes(300, 672), random_codes(80, 672), torch.ones(1, 1)
        product = launcher(left, scale, right, scale, None, torch.bfloat16)
        assert_close(product, (left.float() @ right.float().T).bfloat16(), 0)

    return check


OTHERS = {"torchao": torchao_matmul, "sageattention": sageattention, "library": tritons_library}
KERNELS = OTHERS | {
    "matmul": matmul_by(triton_scaled_matmul),
    "persistent": matmul_by(triton_persistent_matmul),
    "overlapped": matmul_by(gluon_overlapped_matmul),
}


def without_barriers(match):
    return re.sub(r"bar\.sync\s+0;", "", match[0])


def one_group_too_few(match):
    return f"{match[1]} {int(match[2]) + 1}"


ONE_WARP = "{ .reg .pred first; setp.lt.u32 first, %tid.x, 32; @first bar.sync 0; }"
EVERY_CARD, WITH_MMA = (89, 90, 100, 120), (89, 120)
RACE, OUT_OF_BOUNDS = (Fault, "race"), (Fault, "out of bounds")
WRONG, STALE = (WrongValue, None), ((WrongValue, Fault), None)
# Name -> the kernel, the cards on which it has that instruction, the edit, and what must be raised.
DAMAGE = {
    "no barriers": ("library", EVERY_CARD, r"bar\.sync\s+0;", "", STALE),
    "no barriers in a pipeline": ("matmul", (89, 90, 120), r"bar\.sync\s+0;", "", RACE),
    "no barriers before TMA": ("overlapped", (90,), r"(?s)wgmma\.wait_group.*?cp\.async\.bulk", without_barriers, RACE),
    "a barrier for one warp": ("library", EVERY_CARD, r"\bret;", f"{ONE_WARP} ret;", (Fault, "deadlock")),
    "unmasked loads": ("library", EVERY_CARD, r"@%p\d+ (ld\.global)", r"\1", OUT_OF_BOUNDS),
    "unmasked stores": ("library", EVERY_CARD, r"@%p\d+ (st\.global)", r"\1", OUT_OF_BOUNDS),
    "no stores": ("library", EVERY_CARD, r"@%p\d+ st\.global[^;]*;", "", WRONG),
    "misaligned loads": ("library", EVERY_CARD, r"(ld\.global[^;]*\+) 0 \]", r"\1 2 ]", (Fault, "misaligned")),
    "past shared memory": ("library", EVERY_CARD, r", global_smem;", ", 1048576;", OUT_OF_BOUNDS),
    "a wrong lane": ("library", EVERY_CARD, r"(shfl\.sync\.bfly\S+\s+\S+ \S+) 2,", r"\1 1,", WRONG),
    "an unknown instruction": ("library", EVERY_CARD, r"\bex2\.", "ex3.", (Unsupported, "ex3")),
    "an unknown modifier": ("library", EVERY_CARD, r"\badd\.f32", "add.sat.f32", (Unsupported, "sat")),
    "unsigned codes": ("matmul", (89, 90, 120), r"(mma\S+)\.s8\.s8", r"\1.u8.s8", WRONG),
    "not transposed": ("sageattention", WITH_MMA, r"(ldmatrix\S+m8n8\S+)\.trans", r"\1", WRONG),
    "a copy not awaited": ("matmul", EVERY_CARD, r"(cp\.async\.wait_group)\s+(\d)", one_group_too_few, STALE),
    "a product not awaited": ("matmul", (90,), r"(wgmma\.wait_group\S+)\s+(\d)", one_group_too_few, STALE),
    "a TMA store not awaited": ("persistent", (90,), r"cp\.async\.bulk\.wait_group[^;]*;", "", (Fault, None)),
    "a TMA load not awaited": ("persistent", (90,), r"mbarrier\.try_wait\S+ (\w+),[^;]*;", r"mov.pred \1, 1;", STALE),
    "a tensor core not awaited": ("matmul", (100,), r"mbarrier\.try_wait\S+ (\w+),[^;]*;", r"mov.pred \1, 1;", STALE),
}


@on_cards(
    "kernel",
    [(name,) for name in OTHERS],
    quick=[(89, "library")],
    slow=[(89, "sageattention"), (90, "sageattention"), (90, "torchao")],
)
@pytest.mark.parametrize("reverse_warps", [False, True])
def test_other_projects_kernels_pass(capability, kernel, reverse_warps):
    with executing_ptx(capability, reverse_warps=reverse_warps) as launches:
        OTHERS[kernel]()
    assert launches


def damage_cases():
    for name, (kernel, capabilities, *_) in DAMAGE.items():
        yield pytest.param(capabilities[0], name, marks=() if kernel in ("library", "matmul") else pytest.mark.slow)
        yield from (pytest.param(capability, name, marks=pytest.mark.sweep) for capability in capabilities[1:])


@pytest.mark.parametrize(("capability", "name"), list(damage_cases()))
def test_damaged_ptx_fails(capability, name):
    kernel, _, pattern, replacement, (error, message) = DAMAGE[name]
    with executing_ptx(capability) as launches:
        KERNELS[kernel]()
    assert re.search(pattern, launches[-1].ptx)
    damaged = executing_ptx(capability, edit=lambda ptx: re.sub(pattern, replacement, ptx))
    with damaged, pytest.raises(error, match=message):
        KERNELS[kernel]()


@triton.jit
def _add_row_sums(x, totals):
    """Each block loops its own number of times, around a barrier, and after it has changed its total."""
    total = totals + tl.program_id(0)
    tl.atomic_add(total, 1000)
    for row in range(tl.program_id(0) % 3):
        tl.atomic_add(total, tl.sum(tl.load(x + 256 * row + tl.arange(0, 256))))


def test_blocks_that_diverge_are_run_apart_and_take_effect_once():
    x, totals = torch.randint(100, (2, 256), dtype=torch.int32), torch.zeros(7, dtype=torch.int32)
    with executing_ptx(90):
        _add_row_sums[(7,)](x, totals)
    assert totals.tolist() == [1000 + x[: block % 3].sum() for block in range(7)]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("e4m3", torch.float8_e4m3fn)])
@pytest.mark.parametrize("source", ["f4", "f8"])
def test_every_code_and_both_sides_of_every_tie_round_as_in_torch(name, dtype, source):
    type_ = formats.TYPES[name]
    codes = np.arange(2**type_.bits).astype(type_.dtype)
    values = torch.from_numpy(codes).view(dtype).float()
    np.testing.assert_array_equal(formats.decode(codes, type_), values.numpy())
    grid = values[values.isfinite()].unique()
    ties = grid[:-1] / 2 + grid[1:] / 2
    points = torch.cat([grid, ties, ties.nextafter(grid[:-1]), ties.nextafter(grid[1:])])
    rounded = formats.encode(points.numpy().astype(source), type_)
    assert torch.equal(torch.from_numpy(rounded).view(dtype).float(), points.to(dtype).float())


def test_a_fused_multiply_add_rounds_once():
    """The product lies on a tie of FP32, and the addend is too small for FP64 to keep."""
    factor = np.full(2, 1 + 2.0**-12, "f4")
    sums = fused_multiply_add(factor, factor, np.array([2.0**-80, -(2.0**-80)], "f4")).astype("f4")
    tie = Fraction(1 + 2.0**-12) ** 2
    assert [Fraction(float(total)) - tie for total in sums] == [Fraction(1, 2**24), Fraction(-1, 2**24)]
