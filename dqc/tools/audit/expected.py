"""The error that a format explains: what the base's own rows lose when they are rounded to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.checkpoint.foreign import roundings
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight
from dqc.checkpoint.layout import dtype_name
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.kernels.cpu.launchers import rotate_quickly
from dqc.layers.weight_pieces import WeightSource, quantize_pieces
from dqc.quant_methods import Scheme
from dqc.quant_methods.element import ELEMENTS
from dqc.quant_methods.scales import SCALES

CPU = torch.device("cpu")
# How many times the expected error a layer may have. Writers differ in small things, such as a scale's dtype.
ALLOWANCE = 1.3
# GPTQ moves weights away from their nearest codes, to bring the outputs closer.
GPTQ_ALLOWANCE = 2.5
# Either side may have passed through BF16. Quantized layers are large, so they get that error's mean, not its bound.
PLAIN_FLOOR, QUANTIZED_FLOOR = 2.0**-8, 2.0**-9
# A trellis code leaves normal values this × 4^-bits of their energy. Its search is slow, so few rows go through it.
TRELLIS_ERROR, TRELLIS_ROWS = 1.3, 4
# A scale format -> the rules by which other tools choose it, which their files do not name.
_OTHER_RULES = {"e8m0_best": ("e8m0_up", "e8m0_floor"), "e4m3_best": ("e4m3",)}


@dataclass(frozen=True)
class Format:
    label: str
    # Rows of the base -> what rounding adds to them, or noise of the same size.
    noise: Callable[[Tensor], Tensor]
    allowance: float = ALLOWANCE
    is_quantized: bool = True
    # The rows that share a scale, and the columns that are rotated together.
    block_rows: int = 1
    rotation: int = 0

    @property
    def floor(self) -> float:
        return QUANTIZED_FLOOR if self.is_quantized else PLAIN_FLOOR


def energy_of(matrix: Tensor) -> Tensor:
    """Each row's sum of squares, in FP64 so that the sums of those cannot overflow."""
    return torch.linalg.vector_norm(matrix, dim=1).double().square_()


def plain_format(dtype: torch.dtype) -> Format:
    noise = _noise_of(roundings.cast(dtype)) if dtype.is_floating_point else torch.zeros_like
    return Format(dtype_name(dtype), noise, is_quantized=False)


def format_of(tensor: ReadableTensor, is_foreign: bool = True, taps: tuple[int, int] | None = None) -> Format:
    """`taps` are a convolution's, as in `WeightSource`."""
    if not isinstance(tensor, Dequantized | QuantizedWeight):
        return plain_format(tensor.dtype)
    if tensor.rounding is not None:
        rotation = tensor.spec.weights.rotation if isinstance(tensor, QuantizedWeight) else 0
        return Format(tensor.label, _noise_of(tensor.rounding), rotation=rotation)
    if isinstance(tensor, Dequantized):
        return replace(format_of(tensor.values), label=tensor.label)
    spec, scheme, amax = tensor.spec, tensor.spec.weights, _stated_amax(tensor)
    rules = _OTHER_RULES.get(scheme.scale, (scheme.scale,)) if is_foreign else (scheme.scale,)

    def noise(base: Tensor) -> Tensor:
        if scheme.trellis:
            return _trellis_noise(scheme, base)
        by_rule = (_rounding_noise(replace(scheme, scale=rule), base, amax, taps) for rule in rules)
        return max(by_rule, key=lambda errors: float(errors.norm()))

    allowance = GPTQ_ALLOWANCE if spec.gptq else ALLOWANCE
    return Format(spec.label, noise, allowance, block_rows=max(scheme.block_rows, 1), rotation=scheme.rotation)


def _noise_of(rounding: roundings.Rounding) -> Callable[[Tensor], Tensor]:
    """A value that the format cannot hold at all is not explained by it."""
    return lambda base: (rounding(base) - base).nan_to_num_(0, 0, 0)


def _stated_amax(weight: QuantizedWeight) -> float:
    """What a scale for the whole tensor covers. Layers that were fused when it was chosen have a share in that."""
    scheme = weight.spec.weights
    if not scheme.has_tensor_scale:
        return 0
    scale = weight.fields["weight_scale" if scheme.is_per_tensor else "weight_scale_2"].whole()
    return float((scale * ELEMENTS[scheme.element].largest * SCALES[scheme.scale].top).nan_to_num(0, 0, 0))


def _rounding_noise(
    scheme: Scheme, base: Tensor, stated_amax: float = 0, taps: tuple[int, int] | None = None
) -> Tensor:
    amax = None
    if scheme.has_tensor_scale:  # A scale that is too small explains no clipping.
        amax = rotate_quickly(base, scheme.rotation).abs().amax().clamp_min(stated_amax).reshape(1, 1)
    source = replace(WeightSource.of("the base", base), taps=taps)
    rounded = torch.cat([piece.dequantize() for _, piece in quantize_pieces(source, scheme, CPU, amax)])
    return rotate_quickly(rounded, scheme.rotation) - base


def _trellis_noise(scheme: Scheme, base: Tensor) -> Tensor:
    """The largest rows are really coded. The others lose what those do, or what normal values would."""
    energy = energy_of(base)
    largest = energy.topk(min(TRELLIS_ROWS, len(base))).indices
    coded = _rounding_noise(scheme, base[largest])
    share = max(TRELLIS_ERROR / 4**scheme.bits, float((energy_of(coded) / energy[largest]).nan_to_num().median()))
    noise = torch.randn(base.shape, generator=torch.Generator().manual_seed(0))
    noise *= (share * energy / energy_of(noise)).sqrt().float()[:, None]
    noise[largest] = coded
    return noise
