"""Sparse attention as a function of tensors, for dqc's own layers and for hosts alike."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from dqc.backends.attention import HOSTS, TORCH, HostKernel, empty_output, quantized_attention, run_winner
from dqc.backends.attention.problem import SIXTEEN_BITS, Operands
from dqc.errors import warn_once
from dqc.kernels.operator import operator
from dqc.kernels.sparse.attention import Sparsity

# Below this, ordering and choosing cost most of what they save.
LEAST_TOKENS = 4096


# A replayed graph would keep one call's choice of exact tokens.
@operator(empty_output, torch.Tag.cudagraph_unsafe)
def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float,
    share: float, is_picture: Tensor | None, mode: str = "none", host: str = TORCH,
) -> Tensor:  # fmt: skip
    """Operands are [batch, heads, tokens, width], and the mask broadcasts. Returns [batch, tokens, heads, width].

    `is_picture` broadcasts to [batch, tokens], and is best kept on the CPU. Where it is False, the token stays exact.
    A call that is not sparse goes to the host's kernel, quantized if `mode` says so: one without `is_picture`, one
    that is short, causal or not self-attention, and one for which that kernel is faster.
    """
    operands, dense = Operands(query, key, value, mask, is_causal, scale), _dense_host(host, mode)
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        if is_picture is None or not _can_be_sparse(operands, is_picture):
            return HOSTS[dense].function(operands).contiguous()
        return run_winner(operands, Sparsity(share, is_picture.cpu()), dense)


def _can_be_sparse(operands: Operands, is_picture: Tensor) -> bool:
    query = operands.query
    batch, _, tokens, _ = query.shape
    if tokens < LEAST_TOKENS or operands.key.shape[2] != tokens:
        return False
    if operands.is_causal:
        why = "is causal"
    elif query.dtype not in (*SIXTEEN_BITS, torch.float32):
        why = f"is in {query.dtype}"
    elif len(is_picture) not in (1, batch) or is_picture.shape[1] not in (1, tokens):
        why = "has other tokens than the model's inputs account for"
    elif query.is_cuda and torch.cuda.is_current_stream_capturing():
        why = "is being recorded in a CUDA graph"
    else:
        return True
    warn_once(f"sparse_attention skips nothing in a call that {why}.")
    return False


def _dense_host(host: str, mode: str) -> str:
    """The key of what runs in sparse attention's place, and races against it."""
    if mode == "none":
        return host
    if (quantized := f"{host}, {mode}") not in HOSTS:
        HOSTS[quantized] = HostKernel(f"{mode} attention", partial(_quantized, mode, host))
    return quantized


def _quantized(mode: str, host: str, operands: Operands) -> Tensor:
    return quantized_attention(*operands, mode, host)
