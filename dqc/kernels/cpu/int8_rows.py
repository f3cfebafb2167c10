"""Launchers for int8_rows.cpp, for eager mode. Under the compiler their torch twins fuse with their neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.kernels.cpu import library


def quantize_int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of `METHODS["int8"].quantize(x)`."""
    name, x = ("quantize_bf16_rows", x) if x.dtype == torch.bfloat16 else ("quantize_fp32_rows", x.float())
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
    library.call(name, x.contiguous(), *x.shape, codes, scales)
    return codes, scales


def rescale_in_place(sums: Tensor, row_scales: Tensor, channel_scales: Tensor, bias: Tensor | None) -> Tensor:
    """`backends.base.rescale` to FP32, reusing the INT32 sums' memory."""
    sums = sums.contiguous()
    bias = torch.zeros_like(channel_scales) if bias is None else bias.float().contiguous()
    library.call("rescale_in_place", sums, *sums.shape, row_scales.contiguous(), channel_scales.contiguous(), bias)
    return sums.view(torch.float32)
