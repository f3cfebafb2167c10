"""Warm a compiled pipeline up, so that no request waits for the compiler."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dqc.errors import DqcError
from dqc.layers import steps
from dqc.layers.tuning import tune_kernels

# Dynamo treats a size of 1 as a case of its own, and every larger size alike.
BATCH_SIZES = (1, 2)
STEPS = 2


def warm_up(pipe: Any, shapes: Sequence[Mapping[str, Any]] = ({},), **arguments: Any) -> None:
    """Generate once for each of `shapes`, such as {"height": 1024, "width": 768}, alone and in a batch.

    `arguments` go to every call. Give those that change what the denoiser does, such as guidance or a mask. Call it
    in the mode that will serve requests: inside `torch.inference_mode()` or autocast, if they will be.
    """
    if isinstance(pipe, torch.nn.Module):
        raise DqcError("warm_up needs a pipeline. For a lone model, call it once with a batch of 1 and once with 2.")
    tune_kernels(pipe)
    parameters = inspect.signature(pipe.__call__).parameters
    for shape, batch, wide in itertools.product(shapes, BATCH_SIZES, steps.kinds_in(pipe.components.values())):
        with steps.forced(wide):
            defaults = {"prompt": ["warm-up"] * batch, "class_labels": [0] * batch, "batch_size": batch}
            defaults |= {"num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(0)}
            pipe(**{**{key: value for key, value in defaults.items() if key in parameters}, **arguments, **shape})
