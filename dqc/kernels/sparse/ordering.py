"""Sort each head's tokens so that a block holds like queries and like keys. Tensors are [heads, tokens, width].

It uses only products, small Cholesky factors and sorts, none of which waits for a GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

# In tokens.
BLOCK = 64
# The tree works on so many principal components, estimated from so many tokens.
FEATURES, SAMPLE = 16, 1024
# A group's cut is found from so many of its tokens.
GROUP_SAMPLE = 128
POWER_STEPS, REFINEMENTS = 4, 2
# Relative to a moment's mean eigenvalue. It keeps the factor of a singular one finite.
RIDGE = 1e-4
TINY = 1e-30


def block_order(query: Tensor, key: Tensor) -> Tensor:
    """[heads, tokens]. One order serves queries and keys, so a block on the diagonal holds each token's own key.

    A balanced tree: each level halves every group at a whole number of blocks, so all blocks are full at any length.
    """
    points = _features(query, key)
    heads, tokens, _ = points.shape
    blocks, device = tokens // BLOCK, points.device
    order = torch.arange(tokens, device=device).expand(heads, tokens)
    for level in range((blocks - 1).bit_length()):
        groups = 1 << level
        bounds = torch.arange(groups + 1, device=device) * blocks // groups
        places = torch.arange(GROUP_SAMPLE, device=device) * bounds.diff()[:, None] * BLOCK // GROUP_SAMPLE
        directions = _cut_directions(points[:, bounds[:-1, None] * BLOCK + places])
        group_of_block = torch.bucketize(torch.arange(blocks, device=device), bounds[1:], right=True)
        along = (points.unflatten(1, (blocks, BLOCK)) * directions[:, group_of_block]).sum(3)
        # `along` is within ±1, so one sort orders every group and keeps them apart.
        moves = (along + 4 * group_of_block[:, None]).flatten(1).argsort(dim=1, stable=True)
        order, points = order.gather(1, moves), take(points, moves)
    return order


def take(tokens: Tensor, order: Tensor) -> Tensor:
    """Each head's tokens, in that head's order."""
    return tokens[torch.arange(len(tokens), device=tokens.device)[:, None], order]


def metric_of(tokens: Tensor) -> Tensor:
    """A factor L for which the norm of x·L is the root mean square of x's products with the tokens."""
    moment = tokens.mT @ tokens / tokens.shape[1]
    ridge = RIDGE * moment.diagonal(dim1=1, dim2=2).mean(1) + TINY
    identity = torch.eye(moment.shape[1], device=moment.device, dtype=moment.dtype)
    return torch.linalg.cholesky_ex(moment + ridge[:, None, None] * identity).L


def sample_of(tokens: Tensor) -> Tensor:
    """Spread over the sequence by the golden ratio, since a fixed stride could meet one column of the picture."""
    count = tokens.shape[1]
    if count <= SAMPLE:
        return tokens
    return tokens[:, torch.arange(SAMPLE, device=tokens.device) * 40503 % 65536 * count // 65536]


def _features(query: Tensor, key: Tensor) -> Tensor:
    """Unit vectors that are close where two tokens' queries see the keys alike, and their keys are seen alike."""
    queries, keys = sample_of(query), sample_of(key)
    query_mean, key_mean = queries.mean(1, keepdim=True), keys.mean(1, keepdim=True)
    queries, keys = queries - query_mean, keys - key_mean
    query_metric, key_metric = metric_of(keys), metric_of(queries)
    components = _principal_components(torch.cat([queries @ query_metric, keys @ key_metric], 2))
    query_components, key_components = components.chunk(2, 1)
    query_map, key_map = query_metric @ query_components, key_metric @ key_components
    centre = query_mean @ query_map + key_mean @ key_map
    return F.normalize(query @ query_map + key @ key_map - centre, dim=2)


def _principal_components(points: Tensor) -> Tensor:
    """[heads, width, FEATURES], by subspace iteration. A GPU's `eigh` would take the heads one at a time."""
    points = F.normalize(points, dim=2)
    moment = points.mT @ points
    basis = points[:, : min(FEATURES, points.shape[2])].mT
    for _ in range(POWER_STEPS):
        basis = F.normalize(moment @ basis, dim=1)
        basis = torch.linalg.solve_triangular(metric_of(basis).mT, basis, upper=True, left=False)
    return basis


def _cut_directions(groups: Tensor) -> Tensor:
    """[heads, groups, 1, features]: the principal direction, turned to join the halves' means as 2-means does."""
    groups = groups - groups.mean(2, keepdim=True)
    moment, direction = groups.mT @ groups, groups[:, :, :1]
    for _ in range(POWER_STEPS):
        direction = F.normalize(direction @ moment, dim=3)
    for _ in range(REFINEMENTS):
        along = direction @ groups.mT
        middle = along.sort(3).values[..., GROUP_SAMPLE // 2, None]
        direction = F.normalize((along - middle).sign() @ groups, dim=3)
    return direction
