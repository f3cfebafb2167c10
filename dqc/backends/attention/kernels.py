"""Attention's contenders: each tiling of dqc's own kernel, and other projects' kernels if they are installed."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions, version
from typing import Any

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.attention.problem import SIXTEEN_BITS, AttentionKernel, AttentionProblem, Mode, Operands
from dqc.backends.refusals import triton_refusal
from dqc.errors import first_line
from dqc.kernels.attention import value_scales

logger = logging.getLogger(__name__)

TRITON = "triton_attention"
WIDEST_HEAD = 256


class TritonAttention(AttentionKernel):
    gives_reference = True

    def __init__(self, queries: int) -> None:
        """A program takes so many queries."""
        self.name, self.queries = f"{TRITON}_{queries}", queries

    def refusal(self, problem: AttentionProblem) -> str | None:
        if refusal := own_kernel_refusal(problem):
            return refusal
        from dqc.kernels.gpu.attention import tilings_for

        tilings = tilings_for(max(problem.width, problem.value_width))
        return None if self.queries in (tiling.queries for tiling in tilings) else "is a tiling for other heads"

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        from dqc.kernels.gpu.attention import tilings_for, triton_attention

        assert isinstance(mode, str)
        tilings = tilings_for(max(operands.query.shape[3], operands.value.shape[3]))
        return triton_attention(*operands, mode, next(tiling for tiling in tilings if tiling.queries == self.queries))

    @property
    def family(self) -> str:
        return TRITON


def own_kernel_refusal(problem: AttentionProblem) -> str | None:
    """Why no tiling can take the problem."""
    if max(problem.width, problem.value_width) > WIDEST_HEAD:
        return f"takes heads up to {WIDEST_HEAD} wide"
    if refusal := triton_refusal(problem.device, (8, 9) if problem.mode == "fp8" else (8, 0)):
        return refusal
    return None if problem.dtype in SIXTEEN_BITS else "needs BF16 or FP16"


TRITON_TILINGS = tuple(map(TritonAttention, (128, 64, 32)))


class Peer(AttentionKernel):
    """Another project's kernel. Its limits are data, read from its package's source."""

    module: str
    # The first digits of the compute capabilities that it runs on.
    generations: Collection[int]
    dtypes: Collection[torch.dtype] = SIXTEEN_BITS
    widths: Collection[int]
    takes_masks = False
    takes_groups = True

    def refusal(self, problem: AttentionProblem) -> str | None:
        if not self.runs_on(problem.device):
            return "is not for this device"
        if problem.dtype not in self.dtypes or problem.width not in self.widths or problem.value_width != problem.width:
            return "does not take such heads"
        # Kernels disagree on which corner a causal mask starts from.
        if problem.is_causal or (problem.masking and not self.takes_masks):
            return "does not take this mask"
        if problem.is_grouped and not self.takes_groups:
            return "does not take grouped heads"
        return None if self.package else "is not installed"

    def runs_on(self, device: torch.device) -> bool:
        return hardware.cuda_capability(device)[0] in self.generations

    @property
    def package(self) -> Any:
        return _installed(self.module)

    def release(self) -> list[str]:
        return [version(name) for name in _distributions().get(self.module.partition(".")[0], ())]


class Cudnn(Peer):
    """torch prefers it only on some cards. Its public switch for it is global, and would reach other threads."""

    name, module, is_exact = "cudnn_attention", "torch.backends.cudnn", True
    generations, widths = range(8, 13), range(8, 129, 8)
    takes_masks, takes_groups = True, False

    def runs_on(self, device: torch.device) -> bool:
        return super().runs_on(device) and torch.backends.cudnn.is_available()

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        query, key, value, bias, _, scale = operands
        if bias is not None:
            bias = torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias
            bias = bias.to(query.dtype).expand(-1, -1, query.shape[2], key.shape[2])
        outputs = torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, bias, False, scale=scale)
        return outputs[0].transpose(1, 2)


class FlashAttention3(Peer):
    name, module, is_exact = "flash_attention_3", "fa3_fwd_interface", True
    # The build on PyPI leaves FP16 out.
    generations, widths, dtypes = (8, 9), range(8, 257, 8), (torch.bfloat16,)

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        return self.package.flash_attn_func(*_tokens_first(operands), softmax_scale=operands.scale)


class FlashAttention4(Peer):
    name, module, is_exact = "flash_attention_4", "flash_attn.cute.interface", True
    generations, widths = range(8, 13), range(8, 129, 8)

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        out, _ = self.package.flash_attn_func(*_tokens_first(operands), softmax_scale=operands.scale)
        return out


class ComfyKitchen(Peer):
    """Q, K, V and the probabilities are all INT8."""

    name, module = "comfy_kitchen", "comfy_kitchen.sage_attention"
    widths, dtypes, takes_masks = range(1, 257), (*SIXTEEN_BITS, torch.float32), True

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(self.package) and self.package.is_available(device)

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        out = self.package.int8_attention(*operands[:3], scale=operands.scale, attn_mask=operands.mask)
        return out.transpose(1, 2)


class SageAttention(Peer):
    """INT8 Q·K and FP16 P·V, from version 1 or 2."""

    name, module = "sageattention", "sageattention"
    generations, widths = (8, 9, 12), (64, 96, 128)

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        query, key, value, _, _, scale = operands
        # It casts V to FP16, and version 1 sums in FP16 too. A power of two brings V into range without rounding.
        gains = value_scales(value, None).log2_().ceil_().exp2_().clamp_min_(1).to(value.dtype)
        if kernel := getattr(self.package, "sageattn_qk_int8_pv_fp16_cuda", None):
            out = kernel(query, key, value / gains, tensor_layout="HND", sm_scale=scale, pv_accum_dtype="fp32")
        else:  # Version 1 removes K's mean in place.
            out = self.package.sageattn(query, key.clone(), value / gains, tensor_layout="HND", sm_scale=scale)
        return out.mul_(gains.repeat_interleave(query.shape[1] // key.shape[1], 1)).transpose(1, 2)


class SageAttentionFp8(Peer):
    """INT8 Q·K and FP8 P·V, which is what version 2 picks on these cards."""

    name, module = "sageattention_fp8", "sageattention"
    widths = range(1, 129)

    def refusal(self, problem: AttentionProblem) -> str | None:
        if problem.mode != "fp8":
            return "is coarser than attention: int8"
        if refusal := super().refusal(problem):
            return refusal
        return None if hasattr(self.package, "sageattn_qk_int8_pv_fp8_cuda") else "needs version 2"

    def runs_on(self, device: torch.device) -> bool:
        return hardware.cuda_capability(device) in ((8, 9), (9, 0), (12, 0), (12, 1))

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        return self.package.sageattn(*operands[:3], tensor_layout="HND", sm_scale=operands.scale).transpose(1, 2)


def _tokens_first(operands: Operands) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in operands[:3]]


@cache
def _installed(module: str) -> Any:
    """None if it is missing or broken."""
    try:
        return import_module(module)
    except Exception as error:  # A compiled extension that was built for another torch raises anything.
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        if not is_missing:
            logger.warning("%s cannot be imported, so its attention is not tried: %s", module, first_line(error))
        return None


_distributions = cache(packages_distributions)

# In the order that they are expected to win.
PEERS = (FlashAttention4(), FlashAttention3(), Cudnn(), SageAttentionFp8(), ComfyKitchen(), SageAttention())
