"""How much each layer's quantization moves the denoiser's output. One backward pass measures all layers at once.

Each dense layer's output y becomes y + ε·(quantized − y), with ε = 0. For a random vector v, the gradient of v·output
with respect to a layer's ε is v·(the change that the layer causes), whose mean square is that change's squared norm.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dqc.errors import DqcError, RunError, first_line
from dqc.generation import bf16
from dqc.generation.calls import Call, Recording, record_calls
from dqc.generation.generator import Generator
from dqc.generation.offload import (
    Offload,
    differentiable,
    execution_device,
    leave_the_card,
    offload_model,
    run_with_offload,
)
from dqc.generation.sampling import Sample
from dqc.io import progress
from dqc.io.cache import Cache, Entry
from dqc.loading.load_plan import LoadPlan
from dqc.loading.stream import Stream
from dqc.loading.to_memory import fill, load_into_memory
from dqc.planning import convert, structure
from dqc.planning.plan import qualified
from dqc.tools.compare.model_run import ModelRun

# Each call is one random probe of every layer, and this many bring a layer's figure to within about a fifth.
CALLS = 64
MOST_SAMPLES = 16
# Layer -> effect.
Sensitivities = dict[str, float]


@dataclass(frozen=True)
class Probe:
    """Measures candidates against the reference arm's model, keeping each sample's result in `folder`."""

    reference: ModelRun
    candidates: Sequence[ModelRun]
    folder: Path

    def run(self, own: Sequence[Sample], total: int) -> list[Sensitivities]:
        """For each candidate, the sums over `own`, which is this rank's share of `total` samples."""
        if pending := [s for s in own if any(self._recall(arm, s) is None for arm in self.candidates)]:
            conditions, work = self.reference.conditions, partial(self._measure, pending, -(-CALLS // total))
            run_with_offload(conditions.offload, conditions.device, self.reference.plan, work)
            gc.collect()
        sums: list[Counter[str]] = [Counter() for _ in self.candidates]
        for arm, kept in zip(self.candidates, sums, strict=True):
            for sample in own:
                kept.update({name: effect / total for name, effect in (self._recall(arm, sample) or {}).items()})
        return list(map(dict, sums))

    def _measure(self, samples: Sequence[Sample], calls_each: int, offload: Offload) -> None:
        conditions = self.reference.conditions
        device = conditions.device
        dtype = torch.float32 if bf16.is_emulated(device, conditions.dtype) else conditions.dtype
        pipe = load_into_memory(LoadPlan.of(self.reference.candidate.source, None, dtype), device, (), offload=offload)
        denoisers = {name: model for name, model in structure.models_of(pipe).items() if structure.is_denoiser(name)}
        generator = Generator(pipe, conditions.sampling, device, dtype)
        steps = len(samples) * (1 + len(self.candidates))
        with Recording() as recording, progress.task("Ranking layers", steps) as advance:
            calls = {}
            for sample in samples:
                calls[sample] = record_calls(generator, sample, denoisers, recording, calls_each)
                advance(1)
            del pipe, generator  # The text encoders' room goes to the quantized denoiser.
            for arm in self.candidates:
                streams = arm.candidate.load_plan(conditions.dtype, device).streams
                twins = {name: _twin(name, streams[name], device, offload) for name in denoisers}
                for sample in samples:
                    effects: Sensitivities = {}
                    for name, own in calls[sample].items():
                        effects |= measure(name, denoisers[name], twins[name], own, sample.seed + sample.index)
                    self._entry(arm, sample).write_json(effects)
                    advance(1)
                del twins, streams

    def _entry(self, arm: ModelRun, sample: Sample) -> Entry:
        return Cache(self.folder).entry(arm.key, sample.prompt, sample.seed)

    def _recall(self, arm: ModelRun, sample: Sample) -> Sensitivities | None:
        return self._entry(arm, sample).read_json()


def _twin(component: str, stream: Stream, device: torch.device, offload: Offload) -> nn.Module:
    """The quantized denoiser. Only its layers are called, so under any offload they visit the card one by one."""
    convert.choose_backends(stream.model, (), device)
    model = fill(component, stream, device, round_first=False, home=offload.home(device))
    if offload != Offload.NONE:
        offload_model(model, device)
    return model


def measure(component: str, dense: Any, twin: nn.Module, calls: Sequence[Call], seed: int) -> Sensitivities:
    layers = convert.quant_layers(twin)
    if not layers:
        return {}
    dense.requires_grad_(False)
    if getattr(dense, "_supports_gradient_checkpointing", False):
        dense.enable_gradient_checkpointing()  # Only one block's activations are then held at a time.
    random, squares = torch.Generator().manual_seed(seed), torch.zeros(len(layers), dtype=torch.float64)
    for call in calls:
        squares += _projected_changes(dense, layers, call, random).double().square() / len(calls)
    leave_the_card(dense)
    # A layer that breaks the output is worse than any other.
    squares = squares.nan_to_num(1e6, 1e6)
    return {qualified(component, name): float(square) for name, square in zip(layers, squares, strict=True)}


def _projected_changes(dense: Any, layers: Mapping[str, nn.Module], call: Call, random: torch.Generator) -> Tensor:
    dials = torch.zeros(len(layers), device=execution_device(dense), requires_grad=True)

    def blend(place: int, twin: nn.Module, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.no_grad():
            change = twin(inputs[0]).float() - output
        return output + (dials[place] * change).to(output.dtype)

    with ExitStack() as stack, torch.enable_grad(), differentiable(dense):
        for place, (name, twin) in enumerate(layers.items()):
            stack.enter_context(dense.get_submodule(name).register_forward_hook(partial(blend, place, twin)))
        try:
            output = next(leaf for leaf in tree_leaves(call.repeat(dense)) if isinstance(leaf, Tensor)).float()
            if not output.isfinite().all():
                raise DqcError("The unquantized denoiser's output holds NaN or Inf. Try --dtype bfloat16.")
            direction = torch.randn(output.shape, generator=random).to(output.device)
            (gradient,) = torch.autograd.grad(output, dials, direction)
        except RuntimeError as error:
            raise RunError(
                f"Ranking needs a backward pass through {type(dense).__name__}, which failed: {first_line(error)}. "
                "Try a smaller --height and --width, or diffusers' native attention."
            ) from error
    return (gradient / output.detach().norm()).cpu()
