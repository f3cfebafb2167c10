"""Generate one sample, watching for NaN on the way."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dqc.errors import DqcError, RunError, first_line
from dqc.generation.bf16 import fast_bf16
from dqc.generation.sampling import Sample, Sampling
from dqc.kernels.probation import synchronize
from dqc.layers import step_policy
from dqc.models.request import rehearsal

# Sees each denoising step's latents, and returns those that the pipeline should go on with.
StepHook = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Generation:
    # [frames, height, width, 3]
    frames: NDArray[np.uint8]
    is_video: bool
    # False if the denoiser, the decoder or the pixels held NaN or Inf. Such pixels are black in `frames`.
    finite: bool
    seconds: float
    has_sound: bool = False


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
        self.pipe.set_progress_bar_config(disable=True)
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            torch.manual_seed(sample.seed)
            stack.enter_context(self._watching(checks, on_step))
            stack.enter_context(torch.no_grad())
            stack.enter_context(fast_bf16(self.device, self.dtype))
            start = time.perf_counter()
            output = self._call(generator=generator, **arguments)
            synchronize(self.device)
            seconds = time.perf_counter() - start
        outputs = self.sampling.pipeline.outputs(output)
        pixels, is_video = pixels_of(next(iter(outputs.values()), ()), type(self.pipe).__name__)
        finite = all(bool(check) for check in checks) and bool(np.isfinite(pixels).all())
        frames = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
        return Generation(frames, is_video, finite, seconds, outputs.get("audio") is not None)

    def warm_up(self, sample: Sample) -> None:
        """Two steps meet every shape, unless the arguments tie the pipeline to its own number of steps."""
        tied = {"sigmas", "timesteps", "strength", "image"} & {*self.sampling.arguments, *sample.arguments}
        shorten = not tied and self.sampling.arguments.get("num_inference_steps", 0) > 2
        for wide in step_policy.kinds_in(self.pipe.components.values()):
            with rehearsal(wide):
                self.generate(sample, None, **({"num_inference_steps": 2} if shorten else {}))

    def _call(self, **arguments: Any) -> Any:
        name = type(self.pipe).__name__
        try:
            return self.pipe(output_type="np", **arguments)
        except DqcError:
            raise
        except (ValueError, TypeError) as error:
            raise DqcError(f"{name} refused its arguments or its scheduler: {first_line(error)}") from error
        except Exception as error:
            raise RunError(f"{name} failed with {type(error).__name__}: {first_line(error)}") from error

    @contextmanager
    def _watching(self, checks: list[Tensor], on_step: StepHook | None) -> Iterator[None]:
        """Checks stay tensors until the end, so that a GPU never waits for one."""
        if scheduler := self.sampling.new_scheduler():
            # DDPM's pipelines hand their last latents straight to numpy, which has no BF16.
            is_pixels = not any(name in self.pipe.components for name in ("vae", "vqvae"))
            scheduler.step = _WatchedStep(scheduler, scheduler.step, checks, on_step, widen_last=is_pixels)
            self.pipe.scheduler = scheduler

        def check_decoded(module: Any, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor):  # Clamping to the pixel range would hide an infinity.
                checks.append(output.isfinite().all())

        with ExitStack() as stack:
            if (decoder := getattr(getattr(self.pipe, "vae", None), "decoder", None)) is not None:
                stack.enter_context(decoder.register_forward_hook(check_decoded))
            yield


class _WatchedStep:
    """Takes the place of one scheduler's `step`."""

    def __init__(
        self, scheduler: Any, step: Any, checks: list[Tensor], on_step: StepHook | None = None, widen_last: bool = False
    ) -> None:
        functools.update_wrapper(self, step)  # Pipelines read the signature to decide what to pass.
        self._scheduler, self._step, self._taken = scheduler, step, 0
        self._checks, self._on_step, self._widen_last = checks, on_step, widen_last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._checks.append((args[0] if args else kwargs["model_output"]).isfinite().all())
        result = self._step(*args, **kwargs)
        latents = result[0] if self._on_step is None else self._on_step(self._taken, result[0])
        self._taken += 1
        if self._widen_last and self._taken == len(self._scheduler.timesteps):
            latents = latents.float()
        if isinstance(result, tuple):
            return (latents, *result[1:])
        result.prev_sample = latents
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> _WatchedStep:
        """A pipeline copies its scheduler to denoise something else, such as sound, which is only checked for NaN."""
        scheduler = copy.deepcopy(self._scheduler, memo)
        return _WatchedStep(scheduler, copy.deepcopy(self._step, memo), self._checks)


def pixels_of(values: Any, pipeline: str) -> tuple[np.ndarray, bool]:
    """[frames, height, width, 3] in 0..1, and whether they are a video. A batch of pictures counts as frames too."""
    pixels = values.float().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
        raise DqcError(f"{pipeline} returned an array of shape {pixels.shape}, which is neither pictures nor video.")
    frames = pixels.reshape(-1, *pixels.shape[-3:])[..., :3].astype(np.float32)
    if pixels.dtype == np.uint8:
        frames /= 255
    return np.broadcast_to(frames, (*frames.shape[:3], 3)), pixels.ndim == 5 and pixels.shape[1] > 1
