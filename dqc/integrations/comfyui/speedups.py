"""Speed-ups for any of ComfyUI's models. A patcher's clones share one model, so it has them only while one samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.ldm.modules.attention
import diffusers
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from dqc.checkpoint.foreign.comfy_models import comfy_tensors
from dqc.errors import DqcError, warn_once
from dqc.integrations.comfyui.configs import config_from_shapes
from dqc.integrations.comfyui.loading import USUAL_COMPONENT
from dqc.integrations.comfyui.steps import SamplerRun
from dqc.integrations.comfyui.tokens import LAYOUTS
from dqc.models import classes
from dqc.models.request import current_request
from dqc.models.tokens import EVERY_TOKEN
from dqc.models.tuned_for import warn_of_departures
from dqc.planning.recipe import Recipe
from dqc.planning.selection import choose_speedups
from dqc.speedups import SPEEDUPS, States
from dqc.speedups.sparse_calls import CallReader
from dqc.speedups.takeover import require_unwrapped, set_attention

KEY = "dqc"
OVERRIDE = "optimized_attention_override"


@dataclass(frozen=True)
class Attachment:
    """What a patcher carries. ComfyUI hands it on to the clones."""

    # diffusers' model on `meta`, whose names recipes and states use. None: the family is not known.
    skeleton: nn.Module | None
    component: str = USUAL_COMPONENT
    states: States = field(default_factory=dict)
    tuned_for: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Job:
    """One model in one run of a sampler."""

    network: nn.Module
    skeleton: nn.Module | None
    run: SamplerRun
    model_options: dict[str, Any]


def with_recipe(patcher: Any, recipe: Recipe) -> Any:
    """A clone with the recipe's speed-ups. Those that it leaves out stay as they are."""
    network = patcher.model.diffusion_model
    before = patcher.get_attachment(KEY) or Attachment(_skeleton_of(network))
    for name, other in recipe.components.items():
        if name != before.component and any(other.speedups.values()):
            raise DqcError(f"This node has the {before.component} alone. Remove {name} from the recipe's `components`.")
    part = recipe.components.get(before.component, recipe)
    named = recipe.speedups | part.speedups
    picks_layers = named.get("sparse_attention") or (named.get("attention") and (recipe.ignore or part.ignore))
    if picks_layers and before.skeleton is None:
        raise DqcError(
            f"dqc cannot tell the attention layers of {type(network).__name__} apart, as sparse_attention and `ignore` "
            "need it to. Remove those from the recipe."
        )
    if before.skeleton is not None:
        recipe = recipe.model_copy(update={"method": "none"})  # With no method, `ignore` is checked here.
    chosen = choose_speedups(recipe, {before.component: before.skeleton or network}).get(before.component, {})
    kept = {key: state for key, state in before.states.items() if key not in named}
    tuned_for = recipe.tuned_for.model_dump() if recipe.tuned_for else before.tuned_for
    return attach(patcher.clone(), replace(before, states=kept | chosen, tuned_for=tuned_for))


def attach(patcher: Any, attachment: Attachment) -> Any:
    for key, speedup in SPEEDUPS.items():
        if attachment.states.get(key) and key not in HOSTED and not speedup.skips_steps:
            raise DqcError(f"dqc's nodes cannot apply {key}. Set `{key}: none` in the recipe.")
    if sparse := attachment.states.get("sparse_attention"):
        _layout(patcher.model.diffusion_model, sparse)
    patcher.set_attachments(KEY, attachment)
    for kind, wrapper in ((WrappersMP.SAMPLER_SAMPLE, _sample), (WrappersMP.PREDICT_NOISE, _predict)):
        patcher.remove_wrappers_with_key(kind, KEY)
        patcher.add_wrapper_with_key(kind, KEY, wrapper)
    return patcher


def _skeleton_of(network: nn.Module) -> nn.Module | None:
    """ComfyUI's other classes add layers to these, which diffusers' model would not have."""
    shapes = {name: tuple(tensor.shape) for name, tensor in (*network.named_parameters(), *network.named_buffers())}
    if type(network).__name__ not in LAYOUTS or (config := config_from_shapes(shapes)) is None:
        return None
    return classes.build_on_meta(getattr(diffusers, config["_class_name"]), config)


def _sample(executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    attachment, options = guider.model_patcher.get_attachment(KEY), extra_args["model_options"]
    states = {key: state for key, state in attachment.states.items() if state}
    if states and "multigpu_clones" in options:
        raise DqcError(f"{' and '.join(states)} would reach the first GPU's model alone. Sample on one GPU.")
    with SamplerRun(executor.class_obj, guider, sigmas) as run, run.running(), ExitStack() as applied:
        warn_of_departures(attachment.tuned_for or {}, {"steps": run.total})
        job = Job(guider.inner_model.diffusion_model, attachment.skeleton, run, options)
        for key, state in states.items():
            applied.enter_context(HOSTED[key](job, state) if key in HOSTED else _skipping_steps(job, key, state))
        return executor(guider, sigmas, extra_args, *args, **kwargs)


def _predict(executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(run := current_request.get(), SamplerRun):
        run.next_timestep(sigma)
    return executor(x, sigma, *args, **kwargs)


@contextmanager
def _skipping_steps(job: Job, key: str, state: Any) -> Iterator[None]:
    job.run.require_predictable(key)
    if "easycache" in job.model_options["transformer_options"]:
        raise DqcError(f"{key} cannot work beside EasyCache or LazyCache, which skip steps too. Remove one.")
    if "context_handler" in job.model_options:
        raise DqcError(f"{key} cannot tell context windows apart. Remove those, or set `{key}: none`.")
    SPEEDUPS[key].apply(job.network, state)
    try:
        yield
    finally:
        SPEEDUPS[key].apply(job.network, None)


@contextmanager
def _attention(job: Job, modes: Mapping[str, str]) -> Iterator[None]:
    callers = _callers(job, list(modes))
    try:
        for name, mode in modes.items():
            set_attention(callers[name], mode=mode)
        yield
        if job.run.step and not job.model_options["transformer_options"][OVERRIDE].was_called:
            warn_once(f"Attention stayed exact, because ComfyUI's {type(job.network).__name__} offers no way in.")
    finally:
        for caller in callers.values():
            set_attention(caller, mode="none")


@contextmanager
def _sparse_attention(job: Job, state: Mapping[str, Any]) -> Iterator[None]:
    callers = _callers(job, state["layers"])
    reader = vars(job.network)["_dqc_reader"] = vars(job.network).get("_dqc_reader") or CallReader(job.network)
    reader.set(_layout(job.network, state), state["share"], state["exact_steps"])
    try:
        for caller in callers.values():
            set_attention(caller, is_sparse=True)
        yield
    finally:
        reader.set(None)
        for caller in callers.values():
            set_attention(caller, is_sparse=False)


def _layout(network: nn.Module, state: Mapping[str, Any]) -> Any:
    if layout := EVERY_TOKEN if state["all_tokens"] else LAYOUTS.get(type(network).__name__):
        return layout
    raise DqcError(
        f"dqc does not know which tokens of ComfyUI's {type(network).__name__} must stay exact. "
        "Set `sparse_attention: none` in the recipe."
    )


def _callers(job: Job, layers: list[str]) -> dict[str, nn.Module]:
    """For each of these attention layers, a module that reaches torch's attention whenever that layer attends."""
    override = job.model_options["transformer_options"][OVERRIDE] = _TorchAttention()
    if job.skeleton is None:
        return dict.fromkeys(layers, override)
    original = {parts[0].name: name for name, parts in comfy_tensors(job.skeleton).items()}
    callers = {}
    for layer in layers:
        # The innermost module that has all its tensors. In FLUX that is the block.
        names = [name for tensor, name in original.items() if tensor.startswith(f"{layer}.")]
        owner = names[0]
        while not all(name.startswith(f"{owner}.") for name in names) and owner:
            owner = owner.rpartition(".")[0]
        callers[layer] = job.network.get_submodule(owner)
    require_unwrapped(callers, layers)
    return callers


class _TorchAttention(nn.Module):
    """Takes the place of the kernel that ComfyUI chose, since dqc takes over torch's alone."""

    def __init__(self) -> None:
        super().__init__()
        self.was_called = False

    def forward(self, usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.was_called = True
        return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


# Those that reach into a model, and so need code for ComfyUI's.
HOSTED: dict[str, Callable[[Job, Any], AbstractContextManager[None]]] = {
    "attention": _attention,
    "sparse_attention": _sparse_attention,
}
