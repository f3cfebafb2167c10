"""CPU backends. Neither keeps a second copy of a weight."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, rescale, rowwise_refusal
from dqc.quant_methods import Quantized, Scheme, fp4, fp8
from dqc.quant_methods.scheme import narrow_to

# Weights widened at a time. They are multiplied while still in cache, and never reach memory as FP32.
TILE_VALUES = 1 << 20
TILE_ROW_MULTIPLE = 128
# The quickest exact way to widen each element: codes -> value / gain.
WIDEN: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "int8": (Tensor.contiguous, 1.0),
    "e4m3": (fp8.as_half, fp8.HALF_GAIN),
    "e2m1": (fp4.as_half, fp4.HALF_GAIN),
}


class CpuInt8(Backend):
    """oneDNN's INT8 matmul."""

    name = "cpu_int8"
    native = True

    def refusal(self, problem: Problem) -> str | None:
        if problem.device.type != "cpu" or not hardware.cpu_has_int8_dot():
            return "needs a CPU with VNNI or AMX, without which oneDNN's INT8 sums saturate"
        return rowwise_refusal(problem.spec, "int8")

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = activations.quantize(x)
        return rescale(torch._int_mm(inputs.codes, weight.codes.T), inputs.scales, weight.scales, bias, x.dtype)


class CpuFloat(Backend):
    """Any format, by FP32 matmuls on one tile of the weight at a time."""

    name = "cpu_float"
    native = False

    def refusal(self, problem: Problem) -> str | None:
        return None if problem.device.type == "cpu" else "needs a CPU"

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x.float() if activations is None else activations.round_trip(x)
        scheme = weight.scheme
        fields = scheme.element, scheme.scale, scheme.block_rows, scheme.block_columns
        # Compiled, the loop over tiles would be unrolled; eager, the operator's dispatch would cost time.
        matmul = _tiled_matmul_op if torch.compiler.is_compiling() else _tiled_matmul
        result = matmul(inputs, weight.codes, weight.scales, *fields)
        return narrow_to(result if bias is None else result.add_(bias), x.dtype)


def _tiled_matmul(
    inputs: Tensor, codes: Tensor, scales: Tensor, element: str, scale: str, block_rows: int, block_columns: int
) -> Tensor:
    scheme = Scheme(element, scale, block_rows, block_columns)
    channels, columns = codes.shape[0], inputs.shape[1]
    widen, gain = WIDEN[element]
    multipliers = scheme.multipliers(scales)
    step = max(TILE_VALUES // (columns * TILE_ROW_MULTIPLE), 1) * TILE_ROW_MULTIPLE
    buffer = inputs.new_empty(min(step, channels), columns)
    result = inputs.new_empty(inputs.shape[0], channels)
    for start in range(0, channels, step):
        stop = min(start + step, channels)
        tile = buffer[: stop - start].copy_(widen(codes[start:stop])[:, :columns])
        tile_scales = multipliers[start // block_rows : -(-stop // block_rows)] if block_rows else multipliers
        tile = scheme.split(tile).mul_(tile_scales).flatten(2).flatten(0, 1)[: stop - start, :columns]
        result[:, start:stop].addmm_(inputs, tile.T, beta=0, alpha=gain)
    return result


_tiled_matmul_op = torch.library.custom_op("dqc::tiled_matmul", _tiled_matmul, mutates_args=())


@_tiled_matmul_op.register_fake
def _(inputs: Tensor, codes: Tensor, *unused: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], codes.shape[0])
