"""One run of one of ComfyUI's samplers, as a request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dqc.errors import DqcError
from dqc.models.request import Request, Step
from dqc.models.sampler import Sampler

# The samplers whose latents are weighted sums of the guided outputs, each with its calls of the model in a step.
LINEAR_SAMPLERS = {
    **dict.fromkeys(("euler", "lms", "dpmpp_2m", "ipndm", "ipndm_v", "deis", "res_multistep"), 1),
    **dict.fromkeys(("gradient_estimation", "unipc", "unipc_bh2"), 1),
    **dict.fromkeys(("heun", "dpm_2", "exp_heun_2_x0"), 2),
}
# A sampler may move a sigma by its rounding, or by this much away from 1.
SIGMA_TOLERANCE = 1e-3


class SamplerRun(Request):
    def __init__(self, sampler: Any, guider: Any, sigmas: Tensor) -> None:
        super().__init__()
        self.sampler, self.guider, self.sigmas = sampler, guider, sigmas.to("cpu", copy=True)
        function = getattr(sampler, "sampler_function", type(sampler))
        self.name = getattr(function, "__name__", type(function).__name__).removeprefix("sample_")
        # None: it is not among `LINEAR_SAMPLERS`. Another pack's sampler may have one of their names.
        self.order = LINEAR_SAMPLERS.get(self.name) if function.__module__.startswith("comfy.") else None
        self.total = len(sigmas) - 1

    def next_timestep(self, sigma: Tensor) -> None:
        position = self.step.position + 1 if self.step else 0
        if self.order:
            index = position // self.order
        else:
            index = int((self.sigmas[1:] >= sigma.max().item() * (1 - SIGMA_TOLERANCE)).sum())
        self.advance(Step(min(index, self.total - 1), self.total, position, lambda: [self.weights]))

    def require_predictable(self, key: str) -> None:
        """`key` names the speed-up that would skip steps."""
        if self.order is None:
            names = ", ".join(name.replace("unipc", "uni_pc") for name in LINEAR_SAMPLERS)
            raise DqcError(
                f"{key} cannot work with the sampler {self.name}: it adds noise, chooses its own steps, or is not "
                f"known to dqc. Choose ddim or one of {names}, or set `{key}: none`."
            )
        if self.sampler.extra_options.get("s_churn"):
            raise DqcError(f"{key} cannot work with s_churn, which adds noise. Set that to 0, or `{key}: none`.")

    @cached_property
    def weights(self) -> Sampler:
        """From running the sampler itself on unit vectors."""
        zero = torch.zeros(1, 1, 1, 1, device="cpu")
        times = self._run(zero, lambda position: zero).sigmas

        def loop(first: Tensor, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            return self._run(first, outputs.__getitem__).latents[1:]

        probed = Sampler.probed(times, loop, is_flow=False, predicts_noise=False)
        # Whether x0 = latent − sigma × output, as for a flow's velocity and for the noise.
        half, model_sampling = torch.tensor([0.5]), self.guider.inner_model.model_sampling
        if not torch.allclose(model_sampling.calculate_denoised(half, zero + 2, zero + 4), zero + 3):
            return probed
        is_flow = bool(model_sampling.noise_scaling(half, zero, zero + 1, False) < 1)
        return replace(probed, sigmas=probed.times, is_flow=is_flow)

    def _run(self, first: Tensor, output_at: Callable[[int], Tensor]) -> _Probe:
        probe = _Probe(self.guider, output_at)
        options = {"extra_args": {}, "callback": None, "disable": True, **self.sampler.extra_options}
        probe.latents.append(
            self.sampler.sampler_function(probe, first.float().clone(), self.sigmas.clone(), **options)
        )
        return probe


class _Probe:
    """Takes the model's place in a sampler. It returns given outputs, and notes what it is called with."""

    def __init__(self, guider: Any, output_at: Callable[[int], Tensor]) -> None:
        self.inner_model, self.output_at = guider, output_at  # Samplers look the model's kind up there.
        self.latents: list[Tensor] = []
        self.sigmas: list[float] = []

    def __call__(self, latent: Tensor, sigma: Tensor, **unused: Any) -> Tensor:
        output = self.output_at(len(self.sigmas)).float()  # Some samplers take no other dtype.
        self.latents.append(latent.clone())
        self.sigmas.append(sigma.item())
        return self.inner_model.inner_model.model_sampling.calculate_denoised(sigma, output, latent)
