"""The Hadamard rotation inside a kernel. The twin is `rotation.rotate`, whose order of sums this keeps.

Triton gives a flat tensor's slowest index bits to each thread's registers. So the values are transposed until the bits
that two passes mix are the slowest, and those passes then need no shuffle. That takes 16 values a thread, or more.
"""

import triton
import triton.language as tl


@triton.jit
def rotate(values, GROUP: tl.constexpr):
    """Each GROUP consecutive FP32 values, which is 0, 4, 16, 64 or 256."""
    if GROUP > 0:
        LOW: tl.constexpr = 4 if GROUP == 4 else 16
        HIGH: tl.constexpr = GROUP // LOW
        GROUPS: tl.constexpr = values.numel // GROUP
        flat = _mix_slowest(tl.ravel(tl.reshape(values, (GROUPS * HIGH, LOW)).T), LOW)
        flat = tl.ravel(tl.permute(tl.reshape(flat, (LOW, GROUPS, HIGH)), (2, 1, 0)))
        if HIGH > 1:
            flat = _mix_slowest(flat, HIGH)
        values = tl.reshape(tl.permute(tl.reshape(flat, (HIGH, GROUPS, LOW)), (1, 0, 2)), values.shape)
    return values


@triton.jit
def _mix_slowest(flat, SIZE: tl.constexpr):
    """Rotate along the first axis of `flat`, seen as [SIZE, -1]. SIZE is 4 or 16."""
    first, second = halves(flat)
    a, b = halves(first)
    c, d = halves(second)
    if SIZE == 16:
        a, b, c, d = _mix_slowest(a, 4), _mix_slowest(b, 4), _mix_slowest(c, 4), _mix_slowest(d, 4)
    half = ((a + b) + (c + d)) * 0.5
    return _concatenate(_concatenate(half - d, half - c), _concatenate(half - b, half - a))


@triton.jit
def halves(flat):
    return tl.split(tl.reshape(flat, (2, flat.numel // 2)).T)


@triton.jit
def _concatenate(first, second):
    return tl.ravel(tl.join(first, second).T)
