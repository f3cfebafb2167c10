"""Fit a basis to a time embedder, choose its rank, and check each layer against the method that it would have had."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.layers.folded import FOLDED_DTYPE, fold_rows, multiply_folded
from dqc.layers.product import dense_weight
from dqc.layers.weight_pieces import WeightSource, quantize_weight, require_finite
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.weight import empty_fields, fields_of
from dqc.rewrites.fold.basis import BF16_ROUNDING, errors_by_rank, fit_leading_basis, gathered
from dqc.rewrites.fold.curve import OVERSHOOT, Curve, measure_sinusoid
from dqc.rewrites.fold.guards import share_outside
from dqc.rewrites.fold.record import Fold

# Ranks are multiples of it, which matmuls like.
RANK_STEP = 8
# Trained layers may read the small directions more than the large, and then need a higher rank than their inputs do.
RANK_GROWTH = 1.2
# A wave through P radians spans P/π directions, and the activations add overtones. With these, the bound is 576 for
# Qwen-Image's embedder and 16 for MiniMax-H3's, a little above what they need with random weights.
OVERTONES, SPARE_RANK = 1.76, 12
POINTS_PER_DIRECTION, FEWEST_POINTS = 3, 256
# Timesteps that go through the embedder at a time, and values of its weights, which are read again for each batch.
BATCH, PIECE = 256, 1 << 18
# Each layer is checked on this many runs of this many rows, at the worst timesteps and as many evenly spaced ones.
BANDS, BAND_ROWS, WORST_TIMESTEPS = 4, 16, 64
# The guard allows this many times what BF16 leaves outside the basis.
TOLERANCE_MARGIN, MOST_TOLERANCE = 2, 0.5
CPU = torch.device("cpu")
# A parameter by name, in the model's precision.
Weights = Callable[[str], WeightSource]


@dataclass(frozen=True)
class Draft:
    """What can be folded, as the model's structure tells."""

    curve: Curve
    # What each layer gets otherwise.
    specs: dict[str, QuantSpec]
    # Of each layer: its outputs, and the bytes of its quantized weight.
    sizes: dict[str, tuple[int, int]]
    # That they compute in.
    dtype: torch.dtype
    # The rank that the highest frequency calls for.
    rank_bound: int

    @classmethod
    def of(cls, model: nn.Module, curve: Curve, specs: dict[str, QuantSpec]) -> Draft:
        @cache
        def quantized_bytes(spec: QuantSpec, rows: int) -> int:
            return sum(field.nbytes for field in empty_fields(spec, rows, curve.width, "meta").values())

        weights = {name: model.get_parameter(f"{name}.weight") for name in specs}
        sizes = {name: (len(weight), quantized_bytes(specs[name], len(weight))) for name, weight in weights.items()}
        _, frequency = measure_sinusoid(model.get_submodule(curve.sinusoid)) or (0, 0)
        directions = OVERTONES * frequency * curve.last_timestep / math.pi + SPARE_RANK
        return cls(
            curve, specs, sizes, next(iter(weights.values())).dtype, RANK_STEP * math.ceil(directions / RANK_STEP)
        )

    def smaller(self, rank: int, names: Iterable[str]) -> dict[str, int]:
        """Those of the layers that are smaller folded than quantized, and by how many bytes."""
        savings = {name: self.sizes[name][1] - self.sizes[name][0] * rank * FOLDED_DTYPE.itemsize for name in names}
        return {name: saving for name, saving in savings.items() if saving > 0}

    def saving(self, rank: int, names: Iterable[str]) -> int:
        """In bytes, once the basis is paid for."""
        return sum(self.smaller(rank, names).values()) - self.curve.width * rank * FOLDED_DTYPE.itemsize

    def bound(self) -> Fold | None:
        return self.record(self.rank_bound, self.specs) if self.saving(self.rank_bound, self.specs) > 0 else None

    def record(self, rank: int, names: Iterable[str], tolerance: float = 0, snr_db: float | None = None) -> Fold:
        curve = self.curve
        return Fold.model_validate(
            {
                "layers": list(self.smaller(rank, names)),
                "rank": rank,
                "sinusoid": curve.sinusoid,
                "last_timestep": curve.last_timestep,
                "embedder": curve.embedder,
                "activations": [activation.__name__ for activation in curve.activations],
                "embedder_layers": curve.layers,
                "tolerance": tolerance,
                "snr_db": snr_db,
            }
        )


@torch.no_grad()
def fit_fold(model: nn.Module, draft: Draft, weights: Weights) -> tuple[Fold, Tensor] | None:
    """The fold and its basis, or None if no layer gains. The model may be on `meta`."""
    with torch.autocast("cpu", enabled=False), CPU:
        embedder = _Embedder(model, draft.curve, weights)
        timesteps = _timesteps(draft)
        fitted, unseen = timesteps[0::2], timesteps[1::2]

        def fit_up_to(rank: int) -> tuple[Tensor, Tensor]:
            """The directions, and for each unseen timestep the error at each rank."""
            directions = fit_leading_basis(partial(embedder.batches_at, fitted), (len(fitted), draft.curve.width), rank)
            batches = map(partial(errors_by_rank, directions), embedder.batches_at(unseen))
            errors = gathered(batches, (len(unseen), directions.shape[1] + 1))
            return directions.to(FOLDED_DTYPE), errors

        directions, errors = fit_up_to(draft.rank_bound)
        best: tuple[Fold, Tensor] | None = None
        for rank in _ranks(errors.amax(0), draft.rank_bound, min(len(fitted), draft.curve.width)):
            most_saved = draft.saving(best[0].rank, best[0].layers) if best else 0
            if draft.saving(rank, draft.specs) <= most_saved:
                break
            if rank > draft.rank_bound:
                directions, errors = fit_up_to(rank)
            basis, checked = directions[:, :rank].contiguous(), unseen[_telling(errors[:, rank])]
            passed = _no_worse_than_quantized(draft, weights, basis, embedder.inputs_at(checked))
            if draft.saving(rank, passed) > most_saved:
                outside = share_outside(embedder.inputs_at(checked, torch.bfloat16), basis)
                tolerance = min(TOLERANCE_MARGIN * max(float(outside.max()), BF16_ROUNDING), MOST_TOLERANCE)
                snr_db = -20 * math.log10(max(*passed.values(), torch.finfo(torch.float32).eps))
                best = draft.record(rank, passed, float(f"{tolerance:.2g}"), round(snr_db, 1)), basis
    return best


def _no_worse_than_quantized(draft: Draft, weights: Weights, basis: Tensor, points: Tensor) -> dict[str, float]:
    """Those layers, each with its error."""
    names = draft.smaller(basis.shape[1], draft.specs)
    errors = {name: _errors(weights(f"{name}.weight"), draft.specs[name], basis, points, draft.dtype) for name in names}
    return {name: folded for name, (folded, quantized) in errors.items() if folded <= quantized}


@dataclass(frozen=True)
class _Embedder:
    """Its weights are read a few rows at a time, as all others are."""

    model: nn.Module
    curve: Curve
    weights: Weights

    def inputs_at(self, timesteps: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
        """What the folded layers get, if the embedder runs in that precision."""
        values = self.model.get_submodule(self.curve.sinusoid)(timesteps).to(precision)
        for step in self.curve.all_steps:
            values = self._linear(step, values) if isinstance(step, str) else step(values)
        return values.float()

    def batches_at(self, timesteps: Tensor) -> Iterator[Tensor]:
        return map(self.inputs_at, timesteps.split(BATCH))

    def _linear(self, layer: str, inputs: Tensor) -> Tensor:
        sources = [self.weights(name) for name, _ in self.model.get_submodule(layer).named_parameters(layer)]
        rows, step = sources[0].rows, max(PIECE // sources[0].columns, 1)
        outputs, wide = inputs.new_empty(len(inputs), rows), inputs.float()
        for start in range(0, rows, step):
            pieces = [source.read(start, min(start + step, rows)).to(CPU, inputs.dtype).float() for source in sources]
            for source, piece in zip(sources, pieces, strict=True):
                require_finite(source.name, piece)
            weight, *bias = pieces
            outputs[:, start : start + step] = F.linear(wide, weight, bias[0].flatten() if bias else None)
        return outputs


def _timesteps(draft: Draft) -> Tensor:
    """Closer together at the ends, which even spacing would fit worst."""
    count = 2 * max(POINTS_PER_DIRECTION * draft.rank_bound, FEWEST_POINTS) + 1
    places = (1 - torch.linspace(0, math.pi, count, dtype=torch.float64).cos()) / 2
    return (places * draft.curve.last_timestep * (1 + OVERSHOOT)).float()


def _ranks(errors: Tensor, bound: int, highest: int) -> Iterator[int]:
    """To try in turn: from the one that reaches BF16's rounding, or from the bound if that is lower."""
    enough = (rank for rank in range(RANK_STEP, len(errors), RANK_STEP) if errors[rank] <= BF16_ROUNDING)
    rank = min(next(enough, len(errors)), bound)
    while rank <= highest:
        yield rank
        rank = RANK_STEP * math.ceil(rank * RANK_GROWTH / RANK_STEP)


def _telling(errors: Tensor) -> Tensor:
    evenly = torch.linspace(0, len(errors) - 1, WORST_TIMESTEPS).long()
    return torch.cat([errors.topk(WORST_TIMESTEPS).indices, evenly])


def _errors(
    weight: WeightSource, spec: QuantSpec, basis: Tensor, points: Tensor, dtype: torch.dtype
) -> tuple[float, float]:
    """The relative errors of some of a layer's outputs at the worst timestep, folded and quantized."""
    starts = range(0, weight.rows, max(weight.rows // BANDS, BAND_ROWS))
    rows = torch.cat([weight.read(start, min(start + BAND_ROWS, weight.rows)) for start in starts]).to(CPU)
    sample, exact = WeightSource.of(weight.name, rows), F.linear(points, rows.float())
    inputs, plain = points.to(dtype), spec.uncalibrated()
    fields = fields_of(quantize_weight(sample, plain.weights, CPU))
    quantized = F.linear(inputs.float(), dense_weight(plain, fields, weight.columns, torch.float32)).to(inputs.dtype)
    folded = multiply_folded(inputs, basis, fold_rows(sample, basis, 0, sample.rows), FOLDED_DTYPE).to(dtype)

    def worst(outputs: Tensor) -> float:
        """NaN or Inf if they overflow."""
        lengths = exact.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
        return float(((outputs.float() - exact).norm(dim=1) / lengths).max())

    return worst(folded), worst(quantized)
