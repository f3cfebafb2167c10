"""Operands of the kind that has made black pictures with other quantized attentions."""

import torch


def hard_operands(dtype, queries=70, keys=90, width=40):
    """K has a huge channel, one head's V is at the limit of FP16, and the padding holds rubbish."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, 2, tokens, width, generator=generator) for tokens in (queries, keys, keys))
    mask = (torch.arange(keys) < keys - 10).view(1, 1, 1, keys)
    query[:, :, 0], key[..., 3], key[:, :, -10:] = 0, 30_000, -3000
    value[:, 1] = (value[:, 1] * 40_000).clamp(-65_000, 65_000)
    value[:, 1, :, 0] = 65_504
    return query.to(dtype), key.to(dtype), value.to(dtype), mask
