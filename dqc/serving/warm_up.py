"""Warm a compiled pipeline up, so that no request waits for the compiler."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dqc.backends import choose
from dqc.errors import DqcError, first_line, warn_once
from dqc.layers import MatmulLayer, step_policy
from dqc.layers.product import multiply
from dqc.models.pipeline_info import PipelineInfo, rehearsal_steps
from dqc.models.request import rehearsal
from dqc.quant_methods.weight import empty_fields

# Dynamo treats a size of 1 as a case of its own, and every larger size alike.
BATCH = 2
PROMPT = "warm-up"


def warm_up(pipe: Any, shapes: Sequence[Mapping[str, Any]] = ({},), **arguments: Any) -> None:
    """Generate once for each of `shapes`, such as {"height": 1024, "width": 768}, alone and in a batch.

    `arguments` go to every call. Give those that change what the denoiser does, such as guidance or a mask. Call it
    in the mode that will serve requests: inside `torch.inference_mode()` or autocast, if they will be.
    """
    if isinstance(pipe, torch.nn.Module):
        raise DqcError("warm_up needs a pipeline. For a lone model, call it once with a batch of 1 and once with 2.")
    tune_kernels(pipe)
    parameters = PipelineInfo.of(pipe).arguments
    steps = rehearsal_steps(pipe)

    def generate(shape: Mapping[str, Any], prompt: str | list[str], batch: int) -> None:
        defaults: dict[str, Any] = {"prompt": prompt, "class_labels": [0] * batch, "batch_size": batch}
        defaults |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
        pipe(**{**{key: value for key, value in defaults.items() if key in parameters}, **arguments, **shape})

    for shape, wide in itertools.product(shapes, step_policy.kinds_in(pipe.components.values())):
        with rehearsal(wide):
            generate(shape, PROMPT, 1)
        with rehearsal(wide), _unless_batches_are_refused(pipe):
            generate(shape, [PROMPT] * BATCH, BATCH)


@contextmanager
def _unless_batches_are_refused(pipe: Any) -> Iterator[None]:
    """Some pipelines take one prompt at a time, and say so only when they are given more."""
    diffusers_logger = logging.getLogger("diffusers")
    level = diffusers_logger.level
    diffusers_logger.setLevel(logging.CRITICAL)  # It logs the traceback of whatever it raises.
    try:
        yield
    except ValueError as error:
        warn_once(f"{type(pipe).__name__} is warmed up for single prompts, since it refused two: {first_line(error)}")
    finally:
        diffusers_logger.setLevel(level)


@torch.no_grad()
def tune_kernels(pipe: Any) -> None:
    """Run one layer of each kind with each size class of rows, as the pipeline would in the present autocast mode."""
    # Only diffusers knows where an offloaded pipeline runs, and only under this name.
    device = getattr(pipe, "_execution_device", None) or pipe.device
    if device.type != "cuda":
        return
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    models = (model for model in pipe.components.values() if isinstance(model, nn.Module))
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, MatmulLayer))
    kinds = {
        (layer.problem(device, autocast or layer.compute_dtype, wide), layer.pin, layer.spec, wide, _bias_dtype(layer))
        for layer in layers
        for wide in (False, bool(layer.spec.wide_steps))
    }
    for problem, pin, spec, wide, bias_dtype in sorted(kinds, key=repr):
        backend, channels, columns = choose(problem, pin), problem.out_features, problem.in_features
        # The layer's own weight may be offloaded. Only the time matters here, so any bytes will do.
        fields = empty_fields(spec, channels, columns, device)
        bias = None if bias_dtype is None else torch.zeros(channels, dtype=bias_dtype, device=device)
        with torch.autocast("cuda", enabled=False):
            for rows in backend.warm_up_rows():
                x = torch.ones(rows, columns, dtype=problem.dtype, device=device)
                multiply(backend, spec, fields, x, bias, wide)


def _bias_dtype(layer: MatmulLayer) -> torch.dtype | None:
    return None if layer.bias is None else layer.bias.dtype
