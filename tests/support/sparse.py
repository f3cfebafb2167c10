"""Sparse attention for quick tests: with no compiler, and with no race that a busy machine could decide."""

import torch

from dqc.backends import attention
from dqc.backends.attention import sparse_kernels
from dqc.backends.race import UNQUANTIZED, Result


def reference_always_wins(monkeypatch):
    """Returns a list that gets the sparsity of each sparse call."""
    calls, attend = [], sparse_kernels.SparseReference.attend

    def noting(kernel, operands, sparsity):
        calls.append(sparsity)
        return attend(kernel, operands, sparsity)

    monkeypatch.setattr(sparse_kernels.SparseReference, "attend", noting)
    monkeypatch.setattr(attention.Race, "result", lambda race: Result({"sparse_reference": 1, UNQUANTIZED: 2}, {}))
    monkeypatch.setattr(attention, "_winners", type(attention._winners)(dict))
    return calls


def clustered(heads, tokens, width, kinds=16, noise=0.15):
    """Q, K and V of shuffled tokens of a few kinds, each of which attends mostly to its like."""
    generator = torch.Generator().manual_seed(0)
    kind = torch.randperm(tokens, generator=generator) % kinds
    centres, values = torch.randn(2, 1, heads, kinds, width, generator=generator)[:, :, :, kind]
    noises = torch.randn(3, 1, heads, tokens, width, generator=generator)
    return 1.5 * centres + noise * noises[0], centres + noise * noises[1], values + noises[2]
