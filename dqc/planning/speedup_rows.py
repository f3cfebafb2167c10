"""What a plan says of quantized attention and of the step cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from dqc.backends.attention import kernel_label
from dqc.models.attention import attention_layers
from dqc.models.roles import Role
from dqc.plan import LayerPlan
from dqc.speedups.attention import quantized_attentions
from dqc.speedups.step_cache.forward import step_cache_of
from dqc.speedups.step_cache.schedule import StepSchedule, schedule_label


def attention_rows(component: str, model: nn.Module, default_device: torch.device) -> Iterator[LayerPlan]:
    """A row for each attention layer, once any is quantized. They hold no weights of their own."""
    if not (quantized := quantized_attentions(model)):
        return
    dtypes = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
    dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.bfloat16)
    device = next((tensor.device for tensor in model.parameters() if not tensor.is_meta), default_device)
    for name in attention_layers(model):
        if name in quantized:
            mode, emulated = quantized[name].attention_mode, device.type == "cpu"
            kernel, why = kernel_label(mode, dtype, device), "the recipe sets attention"
            yield LayerPlan(component, name, (), None, kernel, 0, 0, why, Role.ATTENTION, emulated, mode)
        else:
            yield LayerPlan(component, name, (), None, "exact attention", 0, 0, "ignored", Role.ATTENTION)


def step_caches(models: Mapping[str, nn.Module]) -> dict[str, StepSchedule]:
    return {component: schedule for component, model in models.items() if (schedule := step_cache_of(model))}


def speedup_notes(rows: Sequence[LayerPlan], caches: Mapping[str, StepSchedule]) -> Iterator[str]:
    if any(row.role is Role.ATTENTION and row.emulated for row in rows):
        yield "A CPU emulates quantized attention. That predicts a GPU's picture, but is slower than exact attention."
    for component, schedule in caches.items():
        yield f"{component or 'The model'} computes {schedule_label(schedule)}; the step cache predicts the others."
