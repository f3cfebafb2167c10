"""Generate one sample, watching for NaN on the way."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dqc.backends.timing import seconds_a_call
from dqc.errors import DqcError, RunError, first_line
from dqc.generation.bf16 import fast_bf16
from dqc.generation.media import Media
from dqc.generation.sampling import Sample, Sampling
from dqc.generation.stages import Stopwatch
from dqc.layers import step_policy
from dqc.models.components import Kind, kind_of, models_of
from dqc.models.pipeline_info import hide_progress_bars, rehearsal_steps
from dqc.models.request import rehearsal

# Sees the latents after each denoising step, and returns those that the pipeline should go on with.
StepHook = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Generation:
    media: Media
    seconds: float
    # Stage -> its part of those.
    stage_seconds: dict[str, float]


@dataclass(frozen=True)
class Generator:
    pipe: Any
    sampling: Sampling
    device: torch.device
    dtype: torch.dtype

    def generate(self, sample: Sample, on_step: StepHook | None = None, **overrides: Any) -> Generation:
        arguments = self.sampling.call_arguments(sample) | overrides
        # On the CPU, so that every device draws the same noise.
        generator = torch.Generator("cpu").manual_seed(sample.seed)
        checks: list[Tensor] = []
        results: list[Any] = []
        stopwatch = Stopwatch(self.device)
        hide_progress_bars(self.pipe)
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            torch.manual_seed(sample.seed)
            stack.enter_context(self._watching(checks, on_step))
            stack.enter_context(stopwatch.watching(models_of(self.pipe)))
            stack.enter_context(torch.no_grad())
            stack.enter_context(fast_bf16(self.device, self.dtype))
            seconds = seconds_a_call(lambda: results.append(self._call(generator=generator, **arguments)), self.device)
        pipeline = self.sampling.pipeline
        media = Media.of_outputs(pipeline.outputs(results[0]), pipeline.name, *pipeline.rates(self.pipe, arguments))
        return Generation(replace(media, finite=media.finite and all(map(bool, checks))), seconds, stopwatch.seconds)

    def warm_up(self, sample: Sample) -> None:
        """A few steps meet every shape, unless the arguments tie the pipeline to its own number of steps."""
        steps = rehearsal_steps(self.pipe)
        tied = {"sigmas", "timesteps", "strength", "image"} & {*self.sampling.arguments, *sample.arguments}
        shorten = not tied and self.sampling.arguments.get("num_inference_steps", 0) > steps
        for wide in step_policy.kinds_in(self.pipe.components.values()):
            with rehearsal(wide):
                self.generate(sample, None, **({"num_inference_steps": steps} if shorten else {}))

    def _call(self, **arguments: Any) -> Any:
        name, hint = type(self.pipe).__name__, ""
        if "image" in self.sampling.pipeline.arguments.keys() - arguments.keys():
            hint = " If it needs a picture, pass --image FILE, or in a recipe's calibration the argument image."
        # A modular pipeline takes it whether or not its blocks list it.
        if "output_type" in self.sampling.pipeline.arguments or self.sampling.pipeline.blocks is not None:
            arguments["output_type"] = "np"
        try:
            return self.pipe(**arguments)
        except DqcError:
            raise
        except (ValueError, TypeError) as error:
            raise DqcError(f"{name} refused its arguments or its scheduler: {first_line(error)}{hint}") from error
        except Exception as error:
            raise RunError(f"{name} failed with {type(error).__name__}: {first_line(error)}{hint}") from error

    @contextmanager
    def _watching(self, checks: list[Tensor], on_step: StepHook | None) -> Iterator[None]:
        """Checks stay tensors until the end, so that a GPU never waits for one."""
        models = models_of(self.pipe)
        autoencoders = [model for name, model in models.items() if kind_of(name, model) is Kind.AUTOENCODER]
        if scheduler := self.sampling.new_scheduler():
            # DDPM's pipelines hand their last latents straight to numpy, which has no BF16.
            scheduler.step = _WatchedStep(scheduler, scheduler.step, checks, on_step, widen_last=not autoencoders)
            self.pipe.scheduler = scheduler

        def check_decoded(module: Any, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor):  # Clamping to the pixel range would hide an infinity.
                checks.append(output.isfinite().all())

        with ExitStack() as stack:
            for autoencoder in autoencoders:
                if (decoder := getattr(autoencoder, "decoder", None)) is not None:
                    stack.enter_context(decoder.register_forward_hook(check_decoded))
            yield


class _WatchedStep:
    """Takes the place of one scheduler's `step`."""

    def __init__(
        self, scheduler: Any, step: Any, checks: list[Tensor], on_step: StepHook | None = None, widen_last: bool = False
    ) -> None:
        functools.update_wrapper(self, step)  # Pipelines read the signature to decide what to pass.
        self._scheduler, self._step = scheduler, step
        self._checks, self._on_step, self._widen_last = checks, on_step, widen_last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._checks.append((args[0] if args else kwargs["model_output"]).isfinite().all())
        result = self._step(*args, **kwargs)
        latents = result[0] if self._on_step is None else self._on_step(result[0])
        if self._widen_last and self._was_last(args[1] if len(args) > 1 else kwargs["timestep"]):
            latents = latents.float()
        if isinstance(result, tuple):
            return (latents, *result[1:])
        result.prev_sample = latents
        return result

    def _was_last(self, timestep: Any) -> bool:
        timesteps, taken = self._scheduler.timesteps, getattr(self._scheduler, "step_index", None)
        return bool(timestep == timesteps[-1]) if taken is None else taken == len(timesteps)

    def __deepcopy__(self, memo: dict[int, Any]) -> _WatchedStep:
        """A pipeline copies its scheduler to denoise something else, such as sound, which is only checked for NaN."""
        scheduler = copy.deepcopy(self._scheduler, memo)
        return _WatchedStep(scheduler, copy.deepcopy(self._step, memo), self._checks)
