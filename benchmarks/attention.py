"""What sparse and quantized attention cost in fidelity, beside comfy-kitchen's Sol-Attn, and what sparsity gains.

It downloads dinov2-small. The method's constants were chosen on the last two photographs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from skimage import data, transform
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import dqc
from benchmarks.fidelity import decibels
from benchmarks.table import Table, run
from dqc.backends import attention
from dqc.backends.attention.problem import SPARSE, AttentionProblem, exact_attention, usual_operands
from dqc.backends.hardware import best_device
from dqc.backends.timing import time_in_turns
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention

DINO = "facebook/dinov2-small"
PHOTOGRAPHS = ("chelsea", "rocket", "astronaut", "coffee")
# 64 patches of 14 px each way.
SIDE = 896
SMALL_SIDE = 224
HEADS, WIDTH = 2, 128
LENGTHS = (4096, 10_000, 20_000, 32_760)
Encode = Callable[[Tensor], Any]


class SolAttn(TorchFunctionMode):
    """It computes the share of the blocks, and gets its diagonal band and its summaries on top of that."""

    def __init__(self, share: float) -> None:
        self.share = share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from comfy_kitchen.backends.eager.sol_attn import sol_attn

        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        heads = zip(*(tensor.transpose(1, 2).split(1, 2) for tensor in args[:3]), strict=True)
        return torch.cat([sol_attn(*head, topk_ratio=self.share) for head in heads], 2).transpose(1, 2)


def _tokens(model: Any, photograph: str, side: int) -> Tensor:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = torch.tensor(transform.resize(getattr(data, photograph)(), (side, side)), dtype=torch.float32)
    tokens = model.embeddings(((pixels - mean) / deviation).permute(2, 0, 1)[None])
    # Without the class token, the large picture is whole blocks.
    return tokens[:, 1:] if side == SIDE else tokens


@torch.no_grad()
def fidelity(photographs: int = len(PHOTOGRAPHS), share: float = 0.25) -> Table:
    """In FP32, with every layer's attention changed."""
    model, names = transformers.AutoModel.from_pretrained(DINO), PHOTOGRAPHS[:photographs]

    def changed(**keys: object) -> Encode:
        dqc.quantize(encoder := copy.deepcopy(model.encoder), {"method": "none"} | keys)
        return encoder

    def sol_attn(tokens: Tensor) -> Any:
        with SolAttn(share):
            return model.encoder(tokens)

    quantized = {f"`attention: {mode}`": changed(attention=mode) for mode in ("int8", "fp8")}
    sparse = {
        f"`sparse_attention: {share}`": changed(sparse_attention={"share": share, "all_tokens": True}),
        "comfy-kitchen's Sol-Attn, same share": sol_attn,
    }
    rows = {}
    for pixels, encoders in ((SMALL_SIDE, quantized), (SIDE, sparse)):
        inputs = [_tokens(model, name, pixels) for name in names]
        expected = [model.layernorm(model.encoder(tokens)[0]) for tokens in inputs]
        for name, encode in encoders.items():
            outputs = [model.layernorm(encode(tokens)[0]) for tokens in inputs]
            if any(map(torch.equal, expected, outputs)):
                raise RuntimeError(f"{name} ran exact attention, which must have won its race. Is the machine busy?")
            rows[name] = {"Tokens": f"{inputs[0].shape[1]:,}", "dB": f"{min(map(decibels, expected, outputs)):.1f}"}
    method = (
        f"Signal-to-noise of dinov2-small's output, on the worst of {len(names)} photographs. "
        "An encoder may overstate the lead over Sol-Attn."
    )
    return Table(method=method, subject="Attention", rows=rows)


@torch.no_grad()
def speed(tokens: list[int] | None = None, share: float = 0.25, dtype: str = "float32", rounds: int = 3) -> Table:
    """Of the faster kernel. The overhead is a call in which no block is attended."""
    device = best_device()
    problem = AttentionProblem(SPARSE, getattr(torch, dtype), device, WIDTH, WIDTH)
    kernels = [kernel for kernel in attention.contenders(problem) if not kernel.is_exact]
    sparsity = Sparsity(share, torch.ones(1, 1, dtype=torch.bool))
    for kernel in kernels:
        kernel.attend(usual_operands(problem, HEADS, 1000, 1000), sparsity)
    rows = {}
    for length in tokens or LENGTHS:
        operands = usual_operands(problem, HEADS, length, length)
        overhead = partial(block_sparse_attention, *operands[:4], operands.scale, sparsity, lambda blocks: blocks.query)
        calls = {"exact": partial(exact_attention, operands), "overhead": overhead}
        calls |= {kernel.name: partial(kernel.attend, operands, sparsity) for kernel in kernels}
        seconds = {name: timing.seconds for name, timing in time_in_turns(calls, device, rounds).items()}
        gain = seconds["exact"] / min(seconds[kernel.name] for kernel in kernels)
        rows[f"{length:,}"] = {"Speed": f"{gain:.1f}×", "Overhead": f"{seconds['overhead'] / seconds['exact']:.0%}"}
    method = (
        f"`sparse_attention: {share}` against exact attention's time, on {HEADS} heads of {WIDTH} in {dtype}, "
        f"as medians of {rounds}. The speed includes the overhead of ordering and choosing blocks."
    )
    return Table(method=method, subject="Tokens", rows=rows)


if __name__ == "__main__":
    run(fidelity, speed)
