"""Fit one layer with SVDQuant's low-rank branch, SmoothQuant, GPTQ and a static scale.

Each technique is tried on top of those kept so far, and kept if it helps on held-out inputs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.backends import BACKENDS
from dqc.calibration.gptq import round_with_gptq
from dqc.calibration.observation import Observation
from dqc.layers.product import multiply
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.element import ELEMENTS
from dqc.quant_methods.rotation import rotate_by_matmul
from dqc.quant_methods.weight import LOW_RANK_DTYPE, fields_of, quantized_of

# A technique must bring the squared error down to this share, or it is not worth its bytes and time.
CLEAR_GAIN = 0.98
# A static scale is there to save time, so it may raise the squared error by this much.
STATIC_ALLOWANCE = 1.1
# How much of each channel's size smoothing moves from the inputs to the weight.
SMOOTHING_STRENGTHS = (0.25, 0.5, 0.75)
SUBSPACE_ITERATIONS = 4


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
        return float((outputs - inputs @ self.weight.T).double().square().sum().nan_to_num(math.inf))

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
        for _ in range(SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr(self.weight @ (hessian @ (self.weight.T @ basis))).Q
        projected = basis.T @ self.weight
        up = basis @ torch.linalg.eigh((projected @ hessian @ projected.T).double()).eigenvectors[:, -rank:].float()
        branch = {"low_rank_up": up.to(LOW_RANK_DTYPE), "low_rank_down": (up.T @ self.weight).to(LOW_RANK_DTYPE)}
        return self.quantized(replace(fit.spec, low_rank=rank), fit.fields | branch)

    def smoothed(self, fit: Fit) -> Fit:
        def relative(sizes: Tensor) -> Tensor:
            return (sizes / sizes.mean()).nan_to_num(1).clamp_min(0.01)  # A silent channel may speak later.

        inputs, columns = (
            relative(self.seen.hessian.diagonal().sqrt()),
            relative(self._remainder(fit.fields).norm(dim=0)),
        )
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
