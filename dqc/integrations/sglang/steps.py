"""SGLang's denoising loop as a host of requests, and the speed-ups that it can therefore run.

Its forward context does not do: some stages put the step's index there, others the timestep, and many a zero. So the
step is read where the standard loop takes it, and pipelines with a loop of their own are refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sglang.multimodal_gen import envs
from sglang.multimodal_gen.runtime.pipelines_core.stages.denoising import DenoisingStage
from torch import nn

from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.layers.step_policy import follow_steps
from dqc.models.request import Request, Step, rehearsal
from dqc.models.scheduler_probe import sampler_of, stochastic_sampler
from dqc.planning.recipe import Recipe
from dqc.speedups import SPEEDUPS, apply_states, skipping_steps, states_of

# On each model that dqc has loaded: the recipe's keys that follow the steps.
FOLLOWERS = "_dqc_step_followers"
# The standard loop's methods that a stage must keep.
LOOP = ("forward", "_run_denoising_step")


def refuse_what_cannot_run(planned: nn.Module, recipe: Recipe | None, server_args: Any) -> None:
    """`planned` is diffusers' model, as the recipe or the checkpoint makes it."""
    asked = states_of(planned) | (recipe.speedups if recipe else {})
    for key, speedup in SPEEDUPS.items():
        if asked.get(key) and not speedup.skips_steps:  # The others reach into diffusers' modules.
            raise DqcError(f"dqc cannot run {key} in SGLang. Switch it off with `{key}: none` in the recipe.")
    followers = _followers_in(planned)
    if followers and server_args.enable_breakable_cuda_graph:
        raise DqcError(
            f"A CUDA graph repeats one step's work, so {followers[0]} would do nothing. "
            f"Leave --enable-breakable-cuda-graph out, or remove {followers[0]}."
        )
    if (skipping := skipping_steps(followers)) and envs.SGLANG_CACHE_DIT_ENABLED:
        raise DqcError(_second_cache(skipping[0], "SGLANG_CACHE_DIT_ENABLED"))


def apply(model: nn.Module, planned: nn.Module) -> None:
    apply_states(model, states_of(planned))
    if wide_steps := _wide_steps_of(planned):
        follow_steps(model, wide_steps)
    setattr(model, FOLLOWERS, _followers_in(planned))


def is_served(model: object) -> bool:
    return hasattr(model, FOLLOWERS)


def require_known_loop(pipeline: Any, served: Iterable[nn.Module]) -> None:
    if not (followers := [key for model in served for key in getattr(model, FOLLOWERS)]):
        return
    stages = (getattr(stage, "standard_stage", stage) for stage in pipeline.stages)
    loops = [stage for stage in stages if isinstance(stage, DenoisingStage)]
    is_changed = any(getattr(type(loop), name) is not getattr(DenoisingStage, name) for loop in loops for name in LOOP)
    if not loops or is_changed:
        raise DqcError(
            f"SGLang's {type(pipeline).__name__} has a denoising loop of its own, whose steps dqc cannot follow. "
            f"Remove {followers[0]}."
        )
    for key in skipping_steps(followers):
        SPEEDUPS[key].check_scheduler(pipeline.modules.get("scheduler"), {})


def run_step(original: Callable[..., None], stage: Any, ctx: Any, step: Any, batch: Any, server_args: Any) -> None:
    """`ctx` lasts for one loop, so it holds the request."""
    if not (followers := getattr(step.current_model, FOLLOWERS, ())):
        return original(stage, ctx, step, batch, server_args)
    if ctx.is_warmup:
        with rehearsal(is_listed=step.step_index % 2 == 1):
            return original(stage, ctx, step, batch, server_args)
    if "dqc" not in ctx.extra:
        for key in skipping_steps(followers):
            _refuse_other_caches(key, ctx, batch)
        ctx.extra["dqc"] = Request()
    request = ctx.extra["dqc"]
    with request.running():
        request.advance(_step_at(step.step_index, ctx, batch))
        return original(stage, ctx, step, batch, server_args)


def _step_at(index: int, ctx: Any, batch: Any) -> Step:
    """Image-to-image runs only the last of the scheduler's timesteps."""
    total, count = len(ctx.timesteps), len(ctx.scheduler.timesteps)
    return Step(
        index,
        total,
        index,
        lambda: [sampler_of(ctx.scheduler, range(count - total, count))],
        stochastic_sampler=stochastic_sampler(ctx.scheduler, ctx.extra_step_kwargs),
        # Under --enable-cfg-parallel a rank makes only one branch's calls, which therefore cannot show it.
        is_guided=bool(batch.do_classifier_free_guidance),
    )


def _followers_in(planned: nn.Module) -> list[str]:
    keys = list(states_of(planned))
    return [*keys, "wide_steps"] if _wide_steps_of(planned) else keys


def _wide_steps_of(planned: nn.Module) -> tuple[int, ...]:
    return next((layer.spec.wide_steps for layer in quant_layers(planned).values() if layer.spec.wide_steps), ())


def _refuse_other_caches(key: str, ctx: Any, batch: Any) -> None:
    """A request may switch these on."""
    for option in ("enable_teacache", "enable_spectrum", "enable_cache_dit"):
        if getattr(batch.sampling_params, option):
            raise DqcError(_second_cache(key, option))
    if ctx.extra.get("cfg_gate_state", {}).get("active"):
        raise DqcError(_second_cache(key, "cfg_gate_step"))


def _second_cache(key: str, option: str) -> str:
    return f"{key} cannot work beside {option}, which counts on seeing every step. Use one of the two."
