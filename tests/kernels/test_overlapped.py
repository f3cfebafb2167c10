"""The Gluon kernel's pipeline. Gluon has no interpreter, so its source runs here on a model of what it calls.

The model is as late as the hardware may be: a copy lands only when it is waited for, and a matrix instruction reads its
operands only when a wait retires it. A wrong phase, slot or wait therefore hangs, or multiplies the wrong data.
"""

import inspect
import types
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("triton")
from dqc.kernels.gpu import overlapped_matmul

ROWS, CHANNELS, STEP, STAGES = 4, 8, 16, overlapped_matmul.STAGES.value


class Buffers:
    def __init__(self, dtype, shape, layout):
        self.shape, self.slots = shape, [torch.full(shape[1:], 99) for _ in range(shape[0])]

    def index(self, slot):
        return self.slots[slot]


class Program:
    def __init__(self, out, number, count):
        self.out, self.phases, self.awaited, self.copies, self.queued = out, {}, {}, {}, []
        self.gl = SimpleNamespace(
            **dict.fromkeys(("int8", "int32", "int64", "constexpr")),
            **dict.fromkeys(("NVMMASharedLayout", "NVMMADistributedLayout", "num_warps"), lambda *a, **k: None),
            program_id=lambda axis: number,
            num_programs=lambda axis: count,
            cdiv=lambda a, b: -(-a // b),
            zeros=lambda shape, *others: torch.zeros(shape, dtype=torch.int64),
            allocate_shared_memory=Buffers,
            minimum=min,
            static_range=range,
            to_tensor=int,
        )

    def init(self, barrier, count):
        self.phases[id(barrier)], self.copies[id(barrier)] = 0, []

    def expect(self, barrier, size, happens):
        if happens:
            assert id(barrier) not in self.awaited, "two phases at once"
            self.awaited[id(barrier)] = size

    def async_copy_global_to_shared(self, matrix, corner, barrier, buffer, happens):
        if happens:
            assert all(buffer.data_ptr() not in (a.data_ptr(), b.data_ptr()) for a, b, _ in self.queued), "still read"
            block = F.pad(matrix, (0, STEP, 0, CHANNELS))[corner[0] :, corner[1] :][: len(buffer), :STEP]
            self.copies[id(barrier)].append((buffer, block))

    def wait(self, barrier, parity):
        if self.phases[id(barrier)] % 2 == parity:  # Otherwise it names a phase that is over, and does not wait.
            copies, self.copies[id(barrier)] = self.copies[id(barrier)], []
            assert self.awaited.pop(id(barrier), None) == sum(block.numel() for _, block in copies), "it would hang"
            for buffer, block in copies:
                buffer.copy_(block)
            self.phases[id(barrier)] += 1

    def invalidate(self, barrier):
        assert id(barrier) not in self.awaited, "a copy is still under way"

    def multiply(self, a, b, sums, is_async):
        self.queued.append((a, b, sums))
        return sums

    def retire(self, outstanding, results):
        while len(self.queued) > outstanding:
            a, b, sums = self.queued.pop(0)
            sums += a @ b
        return results[0]

    def store(self, out, sums, row, channel, *others):
        part = out[row : row + ROWS, channel : channel + CHANNELS]
        part += sums[: len(part), : part.shape[1]]

    def run(self, *arguments):
        self.MBarrierLayout, self.make_tensor_descriptor = (lambda: None), (lambda matrix, *others: matrix)
        names = {"gl": self.gl, "mbarrier": self, "tma": self, "STAGES": STAGES, "_store_tile": self.store}
        names |= {"warpgroup_mma": self.multiply, "warpgroup_mma_wait": self.retire}
        names |= dict.fromkeys(("fence_async_shared", "wait_for_all_warps"), lambda: None)
        for name in ("_overlapped_matmul", "_start_load", "corner_of_tile"):
            source = inspect.unwrap(getattr(overlapped_matmul, name).fn)
            names[name] = types.FunctionType(source.__code__, names)
        names["tl"] = self.gl
        names["_overlapped_matmul"](self.out, *arguments, None, None, None, 1, 1, STEP, ROWS, CHANNELS)


@pytest.mark.parametrize(("rows", "channels"), [(1, 8), (37, 20)])
@pytest.mark.parametrize("steps", [1, 2, STAGES, 2 * STAGES + 1])
@pytest.mark.parametrize("programs", [1, 4])
def test_every_step_waits_for_its_own_data_and_no_buffer_is_refilled_early(rows, channels, steps, programs):
    depth, out = steps * STEP - 3, torch.zeros(rows, channels, dtype=torch.int64)
    left, right = (torch.randint(-127, 128, (count, depth)) for count in (rows, channels))
    for number in range(programs):
        Program(out, number, programs).run(rows, channels, depth, left, right)
    assert torch.equal(out, left @ right.T)
