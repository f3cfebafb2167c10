"""Run a pipeline that is too large for its card, on diffusers' model offloading and group offloading."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from dqc.errors import DqcError, RunError, first_line
from dqc.generation.streaming import Streamer
from dqc.io.words import Offload
from dqc.models import structure
from dqc.models.components import ALONE, Kind, kinds_of, models_of
from dqc.models.inventory import weight_bytes
from dqc.plan import Plan

logger = logging.getLogger(__name__)
T = TypeVar("T")

CPU = torch.device("cpu")
# `auto` lets weights take this share of the free memory, and leaves the rest to activations.
WEIGHTS_SHARE = 0.8
# A whole block is moved at once only if it takes at most this share of the free memory; else each layer is.
BLOCK_SHARE = 0.25
# The attribute in which an offloaded model keeps the device that it computes on.
_RUNS_ON = "_dqc_runs_on"


def free_bytes(device: torch.device) -> float:
    """What the card has free, with what torch has cached. Only CUDA's memory is known, and apart from the host's."""
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def run_with_offload(offload: Offload, device: torch.device, plan: Plan, work: Callable[[Offload], T]) -> T:
    """Call `work`, which loads the plan's pipeline and runs it, with `offload` or the mode that `auto` stands for.

    If the card runs out of memory, `auto` and `block:SIZE` call it again with more offloading; otherwise the error
    names the cure.
    """
    for mode, fallback in _attempts(offload, device, [component.bytes for component in plan.components]):
        try:
            return work(mode)
        except Exception as error:
            if (cause := _out_of_memory(error)) is None:
                raise
            if fallback is None:
                raise RunError(f"{device} ran out of memory. {_cure(mode)} torch says: {first_line(cause)}") from error
            del cause  # Its traceback holds the pipeline.
        logger.warning("%s ran out of memory with --offload %s, so trying again with %s.", device, mode, fallback)
        gc.collect()
        torch.accelerator.empty_cache()
    raise AssertionError("the last attempt returns or raises")


def _attempts(
    offload: Offload, device: torch.device, component_bytes: Sequence[int]
) -> Iterator[tuple[Offload, Offload | None]]:
    """Each mode to try, with the one after it."""
    if device.type == "cpu" and offload.kind in (Offload.MODEL, Offload.BLOCK):
        raise DqcError(f"--offload {offload} moves weights off a GPU, but the device is the CPU. Leave it out.")
    modes = [offload, Offload.BLOCK] if offload.kept_bytes else [offload]
    if offload == Offload.AUTO:
        room = WEIGHTS_SHARE * free_bytes(device)
        needs = {Offload.NONE: sum(component_bytes), Offload.MODEL: max(component_bytes), Offload.BLOCK: 0}
        modes = [mode for mode, size in needs.items() if size <= room] if device.type == "cuda" else [Offload.NONE]
    return zip(modes, [*modes[1:], None], strict=True)


def _out_of_memory(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, torch.OutOfMemoryError):
        error = error.__cause__
    return error


def _cure(mode: Offload) -> str:
    if mode == Offload.BLOCK:
        return "The weights were offloaded already: lower --height, --width or the frames, or pass --device cpu."
    more = "model or --offload block" if mode == Offload.NONE else "block"
    return f"Pass --offload {more}, or lower --height and --width. `dqc fit` lists what fits."


def offload_pipeline(pipe: Any, offload: Offload, device: torch.device) -> Any:
    """Make a pipeline or a lone model, whose weights are at `offload.home(device)`, compute on `device`."""
    models = models_of(pipe)
    if offload == Offload.MODEL and ALONE in models:
        raise DqcError("Model offloading swaps a pipeline's components, and this is one model. Offload by block.")
    if offload == Offload.MODEL:
        if hasattr(pipe, "enable_model_cpu_offload"):
            pipe.model_cpu_offload_seq = pipe.model_cpu_offload_seq or "->".join(models)
            pipe.enable_model_cpu_offload(device=device)
        else:
            from dqc.generation.turns import take_turns  # It imports accelerate, which is slow.

            take_turns(models, device, _is_small_beside_the_rest)
        for model in models.values():
            setattr(model, _RUNS_ON, device)
    elif offload.kind == Offload.BLOCK:
        _offload_by_block(models, device, offload.kept_bytes)
    return pipe


def _offload_by_block(models: Mapping[str, nn.Module], device: torch.device, kept_bytes: int) -> None:
    kinds = kinds_of(models)
    for name, model in models.items():
        if stays_on_the_card(model):
            model.to(device)
            continue
        blocks = structure.repeated_blocks(model)
        by_block = moves_whole_blocks({key: weight_bytes(block) for key, block in blocks.items()}, free_bytes(device))
        offload_model(model, device, by_block)
        if kinds[name] is Kind.DENOISER:
            streamer = Streamer(model, blocks.values() if by_block else (), device, kept_bytes)
            # A helper such as a ControlNet runs between the steps, and so beside the blocks that are kept.
            for other in models.keys() - {name}:
                if kinds[other] is not Kind.OTHER:
                    streamer.make_way_for(models[other])


def _is_small_beside_the_rest(model: nn.Module, device: torch.device) -> bool:
    return weight_bytes(model) <= BLOCK_SHARE * free_bytes(device)


def offload_model(model: nn.Module, device: torch.device, by_block: bool = False) -> None:
    """Offloaded by layer, any of the model's layers can also be called on its own."""
    from diffusers.hooks import apply_group_offloading

    level = "block_level" if by_block else "leaf_level"
    apply_group_offloading(model, device, CPU, offload_type=level, num_blocks_per_group=1)
    setattr(model, _RUNS_ON, device)


def stays_on_the_card(model: nn.Module) -> bool:
    """Under block offloading, if it reads weights before their hooks have run, as `weight_norm` does."""
    has_weight_norm = any(hasattr(module, "weight_g") for module in model.modules())
    return has_weight_norm or not getattr(model, "_supports_group_offloading", True)


def moves_whole_blocks(block_bytes: Mapping[str, int], free: float) -> bool:
    """diffusers finds blocks only in a model's own lists, so not those of a UNet, a VAE or a text encoder."""
    are_its_own = all(name.count(".") == 1 for name in block_bytes)
    return bool(block_bytes) and are_its_own and max(block_bytes.values()) <= BLOCK_SHARE * free


def execution_device(model: nn.Module) -> torch.device:
    """Where the model computes, which under offload is not where its weights are."""
    return getattr(model, _RUNS_ON, None) or next(model.parameters()).device


def leave_the_card(model: nn.Module) -> None:
    """After an offloaded model was called outside its pipeline, or a call was cut short."""
    if hasattr(model, _RUNS_ON):
        nn.Module.to(model, CPU)  # diffusers' own `to` ignores a model under group offloading.


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Let a forward and a backward pass through an offloaded model, with gradient checkpointing, fit on the card."""
    if not hasattr(model, _RUNS_ON):
        yield
        return
    # Autograd keeps a frozen norm's or convolution's weight as the Parameter itself, whose data has left the card
    # again when it is needed. Of one that requires a gradient it keeps an alias. No such gradient is computed.
    kept = [p for m in model.modules() if not isinstance(m, nn.Linear) for p in m.parameters(recurse=False)]
    frozen = [parameter for parameter in kept if parameter.is_floating_point() and not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        # Stopping a recomputation early would skip the hook that takes the block off the card.
        with set_checkpoint_early_stop(False), torch.autograd.graph.save_on_cpu():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
