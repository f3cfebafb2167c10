"""The persistent matmul for INT8, with each step's matrix instructions queued behind the last step's.

Triton overlaps them only for FP32 sums, so this kernel is in Gluon, where the pipeline is written out by hand.
A program's steps are numbered on from tile to tile. Step i uses buffer i % STAGES, whose barrier then completes its
phase number i // STAGES. The loads run STAGES - 1 steps ahead, across the tiles' edges too.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.scaled_matmul import empty_product, launch_through_tma
from dqc.kernels.gpu.tiling import LARGE_CARD, Tiling, corner_of_tile
from dqc.kernels.operator import operator

STAGES = gl.constexpr(4)
TILINGS = (
    Tiling(64, 128, 4, 1, needs=LARGE_CARD, residents=2),
    Tiling(128, 128, 8, 1, needs=LARGE_CARD, residents=1),
    Tiling(256, 128, 8, 1, needs=LARGE_CARD, residents=1),
)
wait_for_all_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # Its name in Triton 3.6.


@gluon.jit
def _start_load(number, left, right, left_buffers, right_buffers, barriers, rows, channels, steps, tiles):
    """Past the program's last step it does nothing."""
    ROWS: gl.constexpr = left_buffers.shape[1]
    CHANNELS: gl.constexpr = right_buffers.shape[1]
    STEP: gl.constexpr = left_buffers.shape[2]
    tile = gl.program_id(0) + number // steps * gl.num_programs(0)
    row, channel = corner_of_tile(gl.minimum(tile, tiles - 1), rows, channels, ROWS, CHANNELS)
    slot, column, exists = number % STAGES, number % steps * STEP, tile < tiles
    barrier = barriers.index(slot)
    mbarrier.expect(barrier, (ROWS + CHANNELS) * STEP, exists)
    tma.async_copy_global_to_shared(left, [row, column], barrier, left_buffers.index(slot), exists)
    tma.async_copy_global_to_shared(right, [channel, column], barrier, right_buffers.index(slot), exists)


@gluon.jit
def _store_tile(
    out, sums, row, channel, rows, channels, row_scales, channel_scales, bias,
    ROW_STRIDE: gl.constexpr, CHANNEL_STRIDE: gl.constexpr,
):  # fmt: skip
    m = gl.minimum(row + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout)), rows - 1)
    n = gl.minimum(channel + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout)), channels - 1)
    values = sums.to(gl.float32) * gl.load(channel_scales + n * CHANNEL_STRIDE)[None, :]
    values *= gl.load(row_scales + m * ROW_STRIDE)[:, None]
    if bias is not None:
        values += gl.load(bias + n).to(gl.float32)[None, :]
    # Each thread then writes 16 bytes at a time.
    by_rows: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    narrowed = gl.convert_layout(numbers.narrow(values, out.dtype.element_ty), by_rows)
    down = row.to(gl.int64) + gl.arange(0, sums.shape[0], gl.SliceLayout(1, by_rows))[:, None]
    across = channel + gl.arange(0, sums.shape[1], gl.SliceLayout(0, by_rows))[None, :]
    gl.store(out + down * channels + across, narrowed, (down < rows) & (across < channels))


@gluon.jit(do_not_specialize=["rows"])
def _overlapped_matmul(
    out, rows, channels, depth, inputs, weight, row_scales, channel_scales, bias,
    ROW_STRIDE: gl.constexpr, CHANNEL_STRIDE: gl.constexpr,
    STEP: gl.constexpr, ROWS: gl.constexpr, CHANNELS: gl.constexpr,
):  # fmt: skip
    swizzled: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=STEP, element_bitwidth=8, rank=2)
    in_registers: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, CHANNELS, 32])
    left = tma.make_tensor_descriptor(inputs, [rows, depth], [depth, 1], [ROWS, STEP], swizzled)
    right = tma.make_tensor_descriptor(weight, [channels, depth], [depth, 1], [CHANNELS, STEP], swizzled)
    left_buffers = gl.allocate_shared_memory(gl.int8, [STAGES, ROWS, STEP], swizzled)
    right_buffers = gl.allocate_shared_memory(gl.int8, [STAGES, CHANNELS, STEP], swizzled)
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(barriers.index(slot), count=1)
    fence_async_shared()
    wait_for_all_warps()

    steps, tiles = gl.cdiv(depth, STEP), gl.cdiv(rows, ROWS) * gl.cdiv(channels, CHANNELS)
    pipeline = left, right, left_buffers, right_buffers, barriers, rows, channels, steps, tiles
    for early in gl.static_range(STAGES - 1):
        _start_load(gl.to_tensor(early), *pipeline)
    number = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        sums = gl.zeros([ROWS, CHANNELS], gl.int32, in_registers)
        for _ in range(steps):
            mbarrier.wait(barriers.index(number % STAGES), number // STAGES % 2)
            a, b = left_buffers.index(number % STAGES), right_buffers.index(number % STAGES).permute((1, 0))
            sums = warpgroup_mma_wait(1, [warpgroup_mma(a, b, sums, is_async=True)])
            wait_for_all_warps()  # Then none still reads the last step's buffer, which the next load fills.
            _start_load(number + STAGES - 1, *pipeline)
            number += 1
        sums = warpgroup_mma_wait(0, [sums])
        row, channel = corner_of_tile(tile, rows, channels, ROWS, CHANNELS)
        _store_tile(
            out, sums, row, channel, rows, channels, row_scales, channel_scales, bias, ROW_STRIDE, CHANNEL_STRIDE
        )
    wait_for_all_warps()
    for slot in gl.static_range(STAGES):
        mbarrier.invalidate(barriers.index(slot))


@operator(empty_product)
def gluon_overlapped_matmul(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `triton_persistent_matmul`, for INT8."""
    return launch_through_tma(_overlapped_matmul, TILINGS, inputs, row_scales, weight, channel_scales, bias, dtype)
