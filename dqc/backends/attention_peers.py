"""Other projects' attention kernels. None is required, and each joins the race if it is installed."""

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
from dqc.backends.attention_problem import SIXTEEN_BITS, AttentionKernel, AttentionProblem, Operands
from dqc.errors import first_line
from dqc.kernels.attention import value_scales

logger = logging.getLogger(__name__)


class Peer(AttentionKernel):
    """Its limits are data, read from its package's source."""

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

    def attend(self, operands: Operands, mode: str) -> Tensor:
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

    def attend(self, operands: Operands, mode: str) -> Tensor:
        return self.package.flash_attn_func(*_tokens_first(operands), softmax_scale=operands.scale)


class FlashAttention4(Peer):
    name, module, is_exact = "flash_attention_4", "flash_attn.cute.interface", True
    generations, widths = range(8, 13), range(8, 129, 8)

    def attend(self, operands: Operands, mode: str) -> Tensor:
        out, _ = self.package.flash_attn_func(*_tokens_first(operands), softmax_scale=operands.scale)
        return out


class ComfyKitchen(Peer):
    """Q, K, V and the probabilities are all INT8."""

    name, module = "comfy_kitchen", "comfy_kitchen.sage_attention"
    widths, dtypes, takes_masks = range(1, 257), (*SIXTEEN_BITS, torch.float32), True

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(self.package) and self.package.is_available(device)

    def attend(self, operands: Operands, mode: str) -> Tensor:
        out = self.package.int8_attention(*operands[:3], scale=operands.scale, attn_mask=operands.mask)
        return out.transpose(1, 2)


class SageAttention(Peer):
    """INT8 Q·K and FP16 P·V, from version 1 or 2."""

    name, module = "sageattention", "sageattention"
    generations, widths = (8, 9, 12), (64, 96, 128)

    def attend(self, operands: Operands, mode: str) -> Tensor:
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

    def attend(self, operands: Operands, mode: str) -> Tensor:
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
