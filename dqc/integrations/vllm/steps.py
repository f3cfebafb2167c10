"""vLLM-Omni's pipelines as hosts of requests. As in diffusers, the step is read from the pipeline's scheduler.

Omni's forward context has a field for the step, but few of its pipelines write it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm_omni.errors import OmniClientError

from dqc.errors import DqcError, RunError
from dqc.layers.step_policy import kinds_in
from dqc.models.pipeline_hooks import PipelineRequest
from dqc.models.request import Rehearsal, Step

# Each has one loop, and steps `self.scheduler` once in each turn of it. A subclass may not.
KNOWN_LOOPS = (
    "FluxPipeline",
    "FluxKontextPipeline",
    "Flux2Pipeline",
    "Flux2KleinPipeline",
    "HunyuanVideo15Pipeline",
    "HunyuanVideo15I2VPipeline",
    "QwenImagePipeline",
    "QwenImageEditPipeline",
    "QwenImageEditPlusPipeline",
    "QwenImageLayeredPipeline",
    "StableDiffusion3Pipeline",
    "Wan22Pipeline",
    "Wan22I2VPipeline",
    "Wan22VACEPipeline",
    "ZImagePipeline",
)


class OmniRequest(PipelineRequest):
    """One call of a pipeline. The requests that Omni batches into it have the same steps."""

    def __init__(self, pipeline: nn.Module, is_warm_up: bool) -> None:
        super().__init__(pipeline, {})
        self.is_warm_up = is_warm_up

    def step_for(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step:
        if (step := super().step_for(model, args, kwargs)) is None:
            raise RunError(f"dqc cannot tell which step {type(self.pipe).__name__} is at. Use vLLM-Omni 0.32.")
        if self.is_warm_up:  # Its two steps must meet both kinds of compiled block, whatever steps are listed.
            return Rehearsal(0, 1, 0, tuple, is_listed=step.index % 2 == 1)
        # The calls would not show it: a rank may see one branch only, and batched requests may share a seed.
        return replace(step, is_guided=getattr(self.pipe.transformer, "do_true_cfg", None))


def open_requests(pipeline: nn.Module, options: Any, key: str) -> None:
    """`key` is one of the recipe's that follow the steps, for messages."""
    if type(pipeline).__name__ not in KNOWN_LOOPS or getattr(pipeline, "is_dmd", False):
        raise DqcError(
            f"vLLM-Omni's {options.model_class_name} has a loop whose steps dqc cannot follow. Remove {key}."
        )
    if options.step_execution or options.streaming_output:
        raise DqcError(
            f"Step execution puts requests at different steps into one call, so {key} cannot work. "
            "Leave --step-execution and streaming out; --max-num-seqs still batches whole requests."
        )
    if options.parallel_config.pipeline_parallel_size > 1:
        raise DqcError(f"Only a pipeline's last stage counts steps, so {key} cannot work. Use --tensor-parallel-size.")
    plain_forward = pipeline.forward
    # Each width has its own graphs, and past Dynamo's limit a block would run eagerly.
    most_graphs = torch._dynamo.config.recompile_limit * len(kinds_in([pipeline]))

    @functools.wraps(plain_forward)
    def forward(batch: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with (
                OmniRequest(pipeline, batch.is_dummy_run()) as request,
                request.running(),
                torch._dynamo.config.patch(recompile_limit=most_graphs),
            ):
                return plain_forward(batch, *args, **kwargs)
        except RunError:
            raise
        except DqcError as error:  # Such as too few steps for the cache's list. The client gets it with status 400.
            raise OmniClientError(str(error)) from error

    pipeline.forward = forward
