"""How much memory each component needs beside its weights, found by a run without weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.generation.sampling import Sampling
from dqc.models import classes
from dqc.models.components import is_denoiser
from dqc.tools.fit.weightless import Activations, WeightlessRun


def trace_activations(source: Source, models: Mapping[str, nn.Module], sampling: Sampling) -> dict[str, Activations]:
    """`models` are all of the pipeline's, unquantized and on `meta`."""
    index = source.pipeline_index or {}
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    pipeline_class = classes.find_class("diffusers", index["_class_name"])
    pipe = pipeline_class.from_pretrained(source.location.folder, local_files_only=True, **absent, **models)
    pipe.set_progress_bar_config(disable=True)
    for name, model in models.items():
        if is_denoiser(name, model):
            model.forward = _once_for_each_shape(model.forward)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), WeightlessRun(models) as run:
        try:
            pipe(**sampling.call_arguments(sampling.samples[0]), output_type="pt")
        except (ValueError, TypeError) as error:
            if any(own.peak_bytes for own in run.activations.values()):
                raise
            raise DqcError(f"{pipeline_class.__name__} refused its arguments: {first_line(error)}") from error
    return run.activations


def _once_for_each_shape(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A later denoising step would only repeat the first one's shapes."""
    results: dict[Any, Any] = {}

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if shapes not in results:
            results[shapes] = forward(*args, **kwargs)
        return results[shapes]

    return call
