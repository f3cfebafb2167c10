"""What sparse attention costs in fidelity, beside comfy-kitchen's Sol-Attn, and what it gains in time.

It downloads dinov2-small. The method's constants were chosen on the first two photographs.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from skimage import data, transform
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import dqc
from benchmarks.fidelity import decibels
from dqc.backends import attention
from dqc.backends.attention.problem import SPARSE, AttentionProblem, exact_attention, usual_operands
from dqc.backends.hardware import best_device, describe
from dqc.backends.timing import time_in_turns
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention

DINO = "facebook/dinov2-small"
PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")
# 64 patches of 14 px each way.
SIDE = 896
HEADS, WIDTH, ROUNDS = 2, 128, 3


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


def fidelity(options: argparse.Namespace) -> Iterator[str]:
    """Signal-to-noise of the last hidden state, in FP32, with every layer sparse and without the class token."""
    model = transformers.AutoModel.from_pretrained(DINO)
    ours = copy.deepcopy(model.encoder)
    dqc.quantize(ours, {"method": "none", "sparse_attention": {"share": options.share, "all_tokens": True}})
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for name in PHOTOGRAPHS:
        pixels = torch.tensor(transform.resize(getattr(data, name)(), (SIDE, SIDE)), dtype=torch.float32)
        tokens = model.embeddings(((pixels - mean) / deviation).permute(2, 0, 1)[None])[:, 1:]
        expected, outputs = model.layernorm(model.encoder(tokens)[0]), {"dqc": ours(tokens)[0]}
        with SolAttn(options.share):
            outputs["Sol-Attn"] = model.encoder(tokens)[0]
        scores = (f"{label} {decibels(expected, model.layernorm(out)):.1f} dB" for label, out in outputs.items())
        yield f"{name:10} {', '.join(scores)}"
    yield f"dqc ran {attention.kernel_label(SPARSE, torch.float32, torch.device('cpu'))}"


def speed(options: argparse.Namespace) -> Iterator[str]:
    """Each kernel's whole call over exact attention's. The overhead is a call in which no block is attended."""
    device = best_device()
    problem = AttentionProblem(SPARSE, getattr(torch, options.dtype), device, WIDTH, WIDTH)
    kernels = [kernel for kernel in attention.contenders(problem) if not kernel.is_exact]
    sparsity = Sparsity(options.share, torch.ones(1, 1, dtype=torch.bool))
    for kernel in kernels:
        kernel.attend(usual_operands(problem, HEADS, 1000, 1000), sparsity)
    yield f"{HEADS} heads of {WIDTH} in {options.dtype}, on {describe(device)}"
    for tokens in options.tokens:
        operands = usual_operands(problem, HEADS, tokens, tokens)
        overhead = partial(block_sparse_attention, *operands[:4], operands.scale, sparsity, lambda blocks: blocks.query)
        calls = {"exact": partial(exact_attention, operands), "overhead": overhead}
        calls |= {kernel.name: partial(kernel.attend, operands, sparsity) for kernel in kernels}
        seconds = {name: timing.seconds for name, timing in time_in_turns(calls, device, ROUNDS).items()}
        exact = seconds["exact"]
        gains = ", ".join(f"{kernel.name} {exact / seconds[kernel.name]:.2f}×" for kernel in kernels)
        yield f"{tokens:6} tokens: exact {exact:.3f} s, {gains}; overhead {seconds['overhead'] / exact:.1%} of exact"


def main() -> None:
    parts = {part.__name__: part for part in (fidelity, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--share", type=float, default=0.25)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 10_000, 20_000, 32_760], help="For speed.")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="For speed.")
    options = parser.parse_args()
    with torch.no_grad():
        for name in options.only:
            print(f"# {name}")
            for line in parts[name](options):
                print(line, flush=True)


if __name__ == "__main__":
    main()
