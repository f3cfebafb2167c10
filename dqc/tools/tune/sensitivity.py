"""How much each layer's quantization moves the denoiser's outputs. One backward pass measures all layers at once.

Each unquantized layer's output y becomes y + ε·(quantized − y), with ε = 0. For a random vector v, the gradient of
v·output with respect to a layer's ε is v·(the change that the layer causes), whose mean square is that change's
squared norm. Each output, such as video and sound, is divided by its own norm, so that the smaller counts as much.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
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
    run_with_offload,
)
from dqc.generation.sampling import Sample
from dqc.io import progress
from dqc.io.cache import Entry
from dqc.layers import quant_layers
from dqc.models.components import denoisers_of, qualified
from dqc.models.inventory import experts_as_modules
from dqc.tools.runs.model_run import ModelRun

# Each call is one random probe of every layer, and this many bring a layer's figure to within about a fifth.
CALLS = 64
MOST_SAMPLES = 16
# The sensitivity of a layer that makes the output NaN: worse than any other.
BROKEN = 1e6
# By the layers' full names.
Sensitivities = dict[str, float]


@dataclass(frozen=True)
class Probe(ABC):
    """Measures candidates against the reference, and keeps each sample's result so that a tuning can resume."""

    reference: ModelRun
    candidates: Sequence[ModelRun]

    def run(self, own: Sequence[Sample], total: int) -> list[Sensitivities]:
        """For each candidate, the sums over `own`, which is this rank's share of `total` samples."""
        if pending := [s for s in own if any(self._entry(run, s).read_json() is None for run in self.candidates)]:
            conditions, work = self.reference.conditions, partial(self._measure, pending, total)
            run_with_offload(conditions.offload, conditions.device, self.reference.plan, work)
            gc.collect()
        sums: list[Counter[str]] = [Counter() for _ in self.candidates]
        for run, kept in zip(self.candidates, sums, strict=True):
            for sample in own:
                kept.update({name: value / total for name, value in self._entry(run, sample).read_json().items()})
        return list(map(dict, sums))

    @abstractmethod
    def _measure(self, samples: Sequence[Sample], total: int, offload: Offload) -> None:
        """Write the entry of each candidate and sample."""

    def _entry(self, run: ModelRun, sample: Sample) -> Entry:
        return self.reference.store.entry(run.key, sample.key)

    def _generator(self, run: ModelRun, offload: Offload) -> Generator:
        conditions = self.reference.conditions
        dtype = torch.float32 if bf16.is_emulated(conditions.device, conditions.dtype) else conditions.dtype
        # As for compiling, a live pipeline then comes as a copy that may be changed.
        pipe = run.model.open(replace(conditions, dtype=dtype, compile=True), offload)
        return Generator(pipe, conditions.sampling, conditions.device, dtype)


class LayerProbe(Probe):
    def _measure(self, samples: Sequence[Sample], total: int, offload: Offload) -> None:
        generator = self._generator(self.reference, offload)
        denoisers = denoisers_of(generator.pipe)
        steps = len(samples) * (1 + len(self.candidates))
        with Recording() as recording, progress.task("Ranking layers", steps) as advance:
            calls = {}
            for sample in samples:
                calls[sample] = record_calls(generator, sample, denoisers, recording, -(-CALLS // total))
                advance(1)
            del generator  # The text encoders' room goes to the quantized denoiser.
            for run in self.candidates:
                twins = run.model.open_components(denoisers, run.conditions, offload)
                for sample in samples:
                    found: Sensitivities = {}
                    for name, own in calls[sample].items():
                        found |= measure(name, denoisers[name], twins[name], own, sample.seed + sample.index)
                    self._entry(run, sample).write_json(found)
                    advance(1)
                del twins


class TextEncoderProbe(Probe):
    """Each candidate quantizes one text encoder and nothing else. Its figure goes under that component's name.

    It is judged by the denoiser's first call, the only one for which the latents are still the reference's.
    """

    def _measure(self, samples: Sequence[Sample], total: int, offload: Offload) -> None:
        with progress.task("Ranking text encoders", len(samples) * (1 + len(self.candidates))) as advance:

            def first_outputs(run: ModelRun) -> Iterator[list[Tensor]]:
                generator = self._generator(run, offload)
                for sample in samples:
                    yield _first_outputs(generator, sample)
                    advance(1)

            references = list(first_outputs(self.reference))
            for run in self.candidates:
                (component,) = {row.component for row in run.plan if row.spec}
                for sample, expected, actual in zip(samples, references, first_outputs(run), strict=True):
                    errors = [(b - a).square().sum() / a.square().sum() for a, b in zip(expected, actual, strict=True)]
                    found: Sensitivities = {component: float(torch.stack(errors).sum().nan_to_num(BROKEN, BROKEN))}
                    self._entry(run, sample).write_json(found)


class _Enough(BaseException):
    """Ends a generation early. It is no `Exception`, which the generator would report as the pipeline's failure."""


def _first_outputs(generator: Generator, sample: Sample) -> list[Tensor]:
    seen: list[tuple[nn.Module, list[Tensor]]] = []

    def stop(denoiser: nn.Module, inputs: Any, output: Any) -> None:
        seen.append((denoiser, [tensor.cpu() for tensor in _predictions(output)]))
        raise _Enough

    with ExitStack() as hooks, suppress(_Enough):
        for model in denoisers_of(generator.pipe).values():
            hooks.enter_context(model.register_forward_hook(stop))
        generator.generate(sample)
    denoiser, output = seen[0]
    leave_the_card(denoiser)
    return output


def _predictions(output: Any) -> list[Tensor]:
    """NaN counts as something."""
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point())
    return [tensor.float() for tensor in tensors if tensor.any()]


def measure(component: str, dense: Any, twin: nn.Module, calls: Sequence[Call], seed: int) -> Sensitivities:
    layers = quant_layers(twin)
    if not layers:
        return {}
    dense.requires_grad_(False)
    if getattr(dense, "_supports_gradient_checkpointing", False):
        dense.enable_gradient_checkpointing()  # Only one block's activations are then held at a time.
    random, squares = torch.Generator().manual_seed(seed), torch.zeros(len(layers), dtype=torch.float64)
    for call in calls:
        squares += _projected_changes(dense, layers, call, random).double().square() / len(calls)
    leave_the_card(dense)
    squares = squares.nan_to_num(BROKEN, BROKEN)
    return {qualified(component, name): float(square) for name, square in zip(layers, squares, strict=True)}


def _projected_changes(dense: Any, layers: Mapping[str, nn.Module], call: Call, random: torch.Generator) -> Tensor:
    epsilons = torch.zeros(len(layers), device=execution_device(dense), requires_grad=True)

    def blend(place: int, twin: nn.Module, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.no_grad():
            change = twin(*inputs).float() - output
        return output + (epsilons[place] * change).to(output.dtype)

    with experts_as_modules(dense), ExitStack() as stack, torch.enable_grad(), differentiable(dense):
        for place, (name, twin) in enumerate(layers.items()):
            stack.enter_context(dense.get_submodule(name).register_forward_hook(partial(blend, place, twin)))
        try:
            outputs = [output for output in _predictions(call.repeat(dense)) if output.requires_grad]
            if not all(output.isfinite().all() for output in outputs):
                raise DqcError("The unquantized denoiser's output holds NaN or Inf. Try --dtype bfloat16.")
            if not outputs:
                return torch.zeros(len(layers))
            # Relative to the first output's norm, since smaller gradients would underflow in FP16.
            norms = [output.detach().norm() for output in outputs]
            directions = [
                torch.randn(output.shape, generator=random).to(output.device) * (norms[0] / norm)
                for output, norm in zip(outputs, norms, strict=True)
            ]
            (gradient,) = torch.autograd.grad(outputs, epsilons, directions)
        except RuntimeError as error:
            raise RunError(
                f"Ranking needs a backward pass through {type(dense).__name__}, which failed: {first_line(error)}. "
                "Try a smaller --height and --width, or diffusers' native attention."
            ) from error
    return (gradient / norms[0]).cpu()
