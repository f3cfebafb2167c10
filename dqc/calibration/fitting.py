"""Observe one layer, and fit it with SVDQuant's low-rank branch, SmoothQuant, GPTQ and a static scale.

Each technique is tried on top of those kept so far, and kept if it helps on held-out inputs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.backends import BACKENDS
from dqc.layers.product import multiply
from dqc.models.experts import GroupedLinear
from dqc.quant_methods import Fields, Quantized, QuantSpec
from dqc.quant_methods.element import ELEMENTS
from dqc.quant_methods.rotation import rotate_by_matmul
from dqc.quant_methods.trellis import encode_with_scales
from dqc.quant_methods.trellis_code import RING, TrellisCode
from dqc.quant_methods.weight import LOW_RANK_DTYPE, fields_of, quantized_of

# Tokens, or patches of a convolution, that one call contributes.
ROWS_PER_CALL = 1024
# Rows that are kept as they are, for each of the two sets of samples.
KEPT_ROWS = 512

# A technique must bring the squared error down to this share, or it is not worth its bytes and time.
CLEAR_GAIN = 0.98
# A static scale is there to save time, so it may raise the squared error by this much.
STATIC_ALLOWANCE = 1.1
# How much of each channel's size smoothing moves from the inputs to the weight.
SMOOTHING_STRENGTHS = (0.25, 0.5, 0.75)
SUBSPACE_ITERATIONS = 4

# GPTQ adds this share of the Hessian's mean diagonal to it: a few samples must not be fitted too closely.
DAMPING = 0.1
# Columns whose errors are passed on to the rest in one matmul.
BATCH = 128
# A ring of a trellis code is searched again each time that this many more of its columns are settled.
STAGE = 64


class Reservoir:
    """A uniform sample of all the rows that were added."""

    def __init__(self, random: torch.Generator) -> None:
        self.rows: Tensor | None = None
        self._random, self._lots = random, torch.empty(0)

    def add(self, rows: Tensor) -> None:
        lots = torch.cat([self._lots, torch.rand(len(rows), generator=self._random)])
        self._lots, places = lots.topk(min(KEPT_ROWS, len(lots)))
        self.rows = (rows if self.rows is None else torch.cat([self.rows, rows]))[places]


class Observation:
    """A layer's inputs, in memory of a fixed size. Only `held_out` sees those samples that nothing may be fitted to."""

    def __init__(self, layer: Any, device: torch.device | None = None) -> None:
        columns, device = _columns(layer), device or layer.weight.device
        self._layer, self._random = layer, torch.Generator().manual_seed(0)
        self.fitting, self.held_out = Reservoir(self._random), Reservoir(self._random)
        # The sum of xᵀx over the rows.
        self.hessian = torch.zeros(columns, columns, device=device)
        self.channel_maxima = torch.zeros(columns, device=device)

    @staticmethod
    def nbytes(layer: Any) -> int:
        columns = _columns(layer)
        return 4 * columns * (columns + 2 * KEPT_ROWS)

    def add(self, inputs: Tensor, is_held_out: bool) -> None:
        rows = self._rows(inputs.detach())
        if len(rows) == 0:
            return
        some = rows[torch.randperm(len(rows), generator=self._random)[:ROWS_PER_CALL]].to(self.hessian.device).float()
        (self.held_out if is_held_out else self.fitting).add(some)
        if not is_held_out:
            self.hessian.addmm_(some.T, some)
            self.channel_maxima = torch.maximum(self.channel_maxima, rows.abs().amax(0).to(some))

    def move_to(self, device: torch.device) -> None:
        self.hessian, self.channel_maxima = self.hessian.to(device), self.channel_maxima.to(device)
        for reservoir in (self.fitting, self.held_out):
            reservoir.rows = None if reservoir.rows is None else reservoir.rows.to(device)

    def _rows(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        if isinstance(layer, nn.Linear | GroupedLinear):
            return inputs.reshape(-1, layer.in_features)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(inputs.reshape(-1, *inputs.shape[-3:]), layer._reversed_padding_repeated_twice, mode)
        patches = F.unfold(padded, layer.kernel_size, layer.dilation, stride=layer.stride)
        return patches.transpose(1, 2).reshape(-1, len(self.hessian))  # A grouped convolution's groups are pooled.


def _columns(layer: Any) -> int:
    """Grouped experts are fitted as one matrix, to the inputs of all of them."""
    return layer.in_features if isinstance(layer, GroupedLinear) else layer.weight[0].numel()


@dataclass(frozen=True)
class Fit:
    spec: QuantSpec
    fields: Fields


def fit_layer(weight: Tensor, wanted: QuantSpec, seen: Observation, must_be_static: bool) -> tuple[Fit, str]:
    """The fit, and a few words on how it went. `weight` is an FP32 matrix."""
    fitter = _Fitter(weight, seen)
    best = fitter.quantized(wanted.uncalibrated(), {})
    if seen.fitting.rows is None or seen.held_out.rows is None:
        return best, "calibration never reached it"
    plain = least = fitter.error(best, seen.held_out.rows)
    for is_wanted, technique, limit in (
        (0 < 2 * wanted.low_rank < min(weight.shape), lambda fit: fitter.low_rank(fit, wanted.low_rank), CLEAR_GAIN),
        (wanted.smoothing, fitter.smoothed, CLEAR_GAIN),
        (wanted.gptq, fitter.with_gptq, CLEAR_GAIN),
        (wanted.static_activations, fitter.static, math.inf if must_be_static else STATIC_ALLOWANCE),
    ):
        if not is_wanted:
            continue
        error = fitter.error(tried := technique(best), seen.held_out.rows)
        if error < limit * max(least, 1e-300):
            best, least = tried, error
    return best, "calibrated" if least != plain else "calibration gained nothing"


@dataclass(frozen=True)
class _Fitter:
    weight: Tensor
    seen: Observation

    def error(self, fit: Fit, inputs: Tensor) -> float:
        outputs = multiply(BACKENDS["reference"], fit.spec, fit.fields, inputs, None)
        errors = (outputs - inputs @ self.weight.T).cpu()  # Macs' GPUs have no float64.
        return float(errors.double().square().sum().nan_to_num(math.inf))

    def quantized(self, spec: QuantSpec, fields: Fields) -> Fit:
        return Fit(spec, fields | fields_of(spec.weights.quantize(self._remainder(fields))))

    def low_rank(self, fit: Fit, rank: int) -> Fit:
        """The branch carries the directions in which the layer's output is largest, so the rest has less to lose."""
        start = torch.randn(len(self.weight), 2 * rank, generator=torch.Generator().manual_seed(0))
        basis, hessian = start.to(self.weight.device), self.seen.hessian
        # With the diagonal added, channels count by their own size too, as their quantization errors do.
        hessian = (hessian + hessian.diagonal().diag()) / hessian.diagonal().mean().clamp_min(
            torch.finfo(hessian.dtype).tiny
        )
        # The matrices to factor are thin, and are factored on the CPU, since not every device can.
        for _ in range(SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr((self.weight @ (hessian @ (self.weight.T @ basis))).cpu()).Q.to(basis.device)
        projected = basis.T @ self.weight
        directions = torch.linalg.eigh((projected @ hessian @ projected.T).cpu().double()).eigenvectors
        up = basis @ directions[:, -rank:].float().to(basis.device)
        branch = {"low_rank_up": up.to(LOW_RANK_DTYPE), "low_rank_down": (up.T @ self.weight).to(LOW_RANK_DTYPE)}
        return self.quantized(replace(fit.spec, low_rank=rank), fit.fields | branch)

    def smoothed(self, fit: Fit) -> Fit:
        def relative(sizes: Tensor) -> Tensor:
            return (sizes / sizes.mean()).nan_to_num(1).clamp_min(0.01)  # A silent channel may speak later.

        inputs = relative(self.seen.hessian.diagonal().sqrt())
        columns = relative(self._remainder(fit.fields).norm(dim=0))
        scales = ((columns ** (1 - strength) / inputs**strength)[None] for strength in SMOOTHING_STRENGTHS)
        fits = (
            self.quantized(replace(fit.spec, smoothing=True), fit.fields | {"mul_scale": scale}) for scale in scales
        )
        rows = self.seen.fitting.rows
        assert rows is not None
        return min(fits, key=lambda tried: self.error(tried, rows))

    def with_gptq(self, fit: Fit) -> Fit:
        group, hessian = fit.spec.weights.rotation, self.seen.hessian
        if fit.spec.smoothing:
            hessian = hessian * fit.fields["mul_scale"] * fit.fields["mul_scale"].T
        hessian = rotate_by_matmul(rotate_by_matmul(hessian, group).T, group)
        remainder, nearest = self._remainder(fit.fields), quantized_of(fit.spec, fit.fields, self.weight.shape[1])
        rounded = round_with_gptq(rotate_by_matmul(remainder, group), hessian, nearest)
        return Fit(replace(fit.spec, gptq=True), fit.fields | fields_of(rounded))

    def static(self, fit: Fit) -> Fit:
        assert fit.spec.activations is not None
        assert self.seen.fitting.rows is not None
        scheme, smoothing = fit.spec.activations, fit.fields.get("mul_scale", 1)
        # Only a sample of the inputs is known rotated.
        inputs = self.seen.fitting.rows if scheme.rotation else self.seen.channel_maxima[None]
        largest = rotate_by_matmul(inputs * smoothing, scheme.rotation).abs().amax()
        scale = scheme.fp32_scales(largest.reshape(1, 1) * ELEMENTS[scheme.element].static_headroom)
        return Fit(replace(fit.spec, static_activations=True), fit.fields | {"input_scale": scale})

    def _remainder(self, fields: Fields) -> Tensor:
        """What is left for the codes to hold."""
        weight = self.weight
        if "low_rank_up" in fields:
            weight = weight - fields["low_rank_up"].float() @ fields["low_rank_down"].float()
        return weight / fields.get("mul_scale", 1)


def round_with_gptq(weight: Tensor, hessian: Tensor, nearest: Quantized) -> Quantized:
    """Round one column at a time, the important ones first, and pass its error on to those that can make up for it.

    `weight` and `hessian` are in the basis of `nearest`, whose scales are kept.
    """
    if nearest.scheme.trellis is not None:
        codes = _trellis_codes(nearest.scheme.trellis, weight, _error_spread(hessian), nearest.scales)
        return replace(nearest, codes=codes)
    element, (rows, columns) = ELEMENTS[nearest.scheme.element], weight.shape
    order = hessian.diagonal().argsort(descending=True, stable=True)
    spread = _error_spread(hessian[order][:, order])
    blocks = nearest.scheme.split(torch.ones_like(weight)) * nearest.multipliers
    steps = blocks.flatten(2).flatten(0, 1)[:rows, :columns].T[order].clamp_min(torch.finfo(torch.float32).tiny)
    pending, codes = weight.T[order], torch.empty_like(steps)  # [columns, rows]
    for start in range(0, columns, BATCH):
        stop = min(start + BATCH, columns)
        for column in range(start, stop):
            codes[column] = element.round_(pending[column] / steps[column])
            error = pending[column].sub_(codes[column] * steps[column])
            pending[column + 1 : stop].addr_(spread[column, column + 1 : stop], error, alpha=-1)
        pending[stop:].addmm_(spread[start:stop, stop:].T, pending[start:stop], alpha=-1)
    return replace(nearest, codes=element.encode(codes[order.argsort()].T.contiguous()))


def _trellis_codes(code: TrellisCode, weight: Tensor, spread: Tensor, scales: Tensor) -> Tensor:
    """A ring's columns are found together and in their own order, so errors are passed on by blocks (BlockLDLQ)."""
    pending, rings = weight.clone(), []
    for start in range(0, weight.shape[1], RING):
        stop = min(start + RING, weight.shape[1])
        wanted, within = pending[:, start:stop], spread[start:stop, start:stop]
        targets = wanted
        for settled in range(STAGE, stop - start + STAGE, STAGE):
            codes = encode_with_scales(code, targets, scales)
            values = code.decode(codes, scales, stop - start) * scales
            errors = torch.linalg.solve_triangular(within, wanted - values, upper=True, left=False)
            # Settled columns now aim at the values that they have, and the others make up for their errors.
            targets = wanted - errors[:, :settled] @ within[:settled]
        pending[:, stop:].addmm_(errors, spread[start:stop, stop:], alpha=-1)
        rings.append(codes)
    return torch.cat(rings, dim=1)


def _error_spread(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, each row divided by its diagonal."""
    identity = torch.eye(len(hessian), device=hessian.device)
    damped = hessian / hessian.diagonal().mean().clamp_min(torch.finfo(torch.float32).tiny) + DAMPING * identity
    # Factoring from the far corner gives that factor's inverse, which saves inverting the whole matrix.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse / inverse.diagonal()[:, None]
