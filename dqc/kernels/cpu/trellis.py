"""Launchers for trellis_search.cpp and trellis_decode.cpp. Their twins are `search_in_torch` and `decode_in_torch`."""

from __future__ import annotations

import ctypes

from torch import Tensor

from dqc.kernels.cpu import library
from dqc.quant_methods.trellis_code import CURVE, MULTIPLIERS

PART = "trellis"


class _Code(ctypes.Structure):
    _fields_ = (
        ("levels", ctypes.c_void_p),
        ("bits", ctypes.c_int64),
        ("multiplier", ctypes.c_int64),
        ("curve", ctypes.c_int64 * len(CURVE)),
    )


def search(targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor:
    code, windows = _Code(levels.data_ptr(), bits, MULTIPLIERS[bits], CURVE), targets.new_empty(targets.shape)
    seams = None if seams is None else seams.contiguous()
    library.call("trellis_search", code, targets.contiguous(), seams, *targets.shape, windows, part=PART)
    return windows


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, levels: Tensor, bits: int) -> None:
    code = _Code(levels.data_ptr(), bits, MULTIPLIERS[bits], CURVE)
    library.call("trellis_decode", code, codes.contiguous(), scales.contiguous(), *out.shape, out, part=PART)
