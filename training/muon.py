"""Muon for matrices and AdamW for the rest, with a linear decay."""

from __future__ import annotations

import torch
from torch import Tensor, nn

WARMUP_STEPS = 50
MOMENTUM = 0.95


class Optimizer:
    """`torch.optim.Muon` iterates in BF16, several times slower on most CPUs, and refuses convolutions."""

    def __init__(self, model: nn.Module, steps: int, learning_rate: float) -> None:
        self.model, self.steps, self.learning_rate, self.taken = model, steps, learning_rate, 0
        layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        self.velocity = {m.weight: torch.zeros_like(m.weight) for m in layers if min(m.weight.shape[:2]) >= 16}
        others = [p for p in model.parameters() if p not in self.velocity]
        self.adam = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        self.taken += 1
        rate = self.learning_rate * min(self.taken / WARMUP_STEPS, 1, 1.5 * (1 - self.taken / self.steps) + 0.01)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for weight, velocity in self.velocity.items():
            if weight.grad is not None:
                velocity.lerp_(weight.grad, 1 - MOMENTUM)
                update = _orthogonalize(weight.grad.lerp(velocity, MOMENTUM).flatten(1))
                # This factor gives the update AdamW's usual size, so that one rate serves both.
                weight.mul_(1 - 0.02 * rate).sub_(
                    update.reshape(weight.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5
                )
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        self.model.zero_grad()


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Push every singular value toward 1 with five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
