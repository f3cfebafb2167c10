"""Hold each fused kernel to its twin on the device itself, before its first use. One that fails runs unfused.

The check takes a few rows, so each process makes it anew, and no failure outlasts its cause.
"""

from __future__ import annotations

import logging
import threading
from typing import Any

import torch
from torch import Tensor

from dqc.errors import first_line, warn_once
from dqc.kernels import probation
from dqc.kernels.fusion import kernel
from dqc.kernels.fusion.kernel import Ending
from dqc.kernels.fusion.program import LOAD, Program, evaluate
from dqc.quant_methods.rotation import rotate

logger = logging.getLogger(__name__)

# One name for all of them, so that a fault which they share costs one start.
NAME = "fused_quantize"
SAMPLES, TOKENS = 2, 3
# Sums in another order, and a card's approximate functions, move a few values across a tie.
MOST_DIFFERING = 0.001
# Values closer than this have the same code, and FP32 scales that differ in their last bits.
SAME_VALUE = 1e-4

_verdicts: dict[tuple[Any, ...], bool] = {}
_checking = threading.Lock()


def run(program: Program, ending: Ending, inputs: list[Tensor], tensor_scale: Tensor | None) -> list[Tensor]:
    """The ending's results, and then the side outputs."""
    if is_sound(program, ending, inputs):
        try:
            results, sides = kernel.run(program, ending, inputs, tensor_scale)
            return results + sides
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Other strides than the check's make Triton compile again, and it raises anything.
            _reject(program, ending, inputs, f"it raised {type(error).__name__}: {first_line(error)}")
    rows, *sides = evaluate(program, inputs, ending.dtype)
    return ending.unfused(rows, tensor_scale) + sides


def is_sound(program: Program, ending: Ending, inputs: list[Tensor]) -> bool:
    device, key = inputs[0].device, _key(program, ending, inputs)
    if (verdict := _verdicts.get(key)) is not None:
        return verdict
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # The check would wait for the card.
        warn_once(
            "A fused quantizer cannot be checked while a CUDA graph is captured, so that graph holds it unfused, "
            "which is slower. Run the model once before you capture it."
        )
        return False
    with _checking:
        if key not in _verdicts:
            dtypes = [x.dtype for x in inputs]
            if fault := probation.fault_of(NAME, device, lambda: _fault(program, ending, dtypes, device)):
                _reject(program, ending, inputs, fault.text)
            else:
                _verdicts[key] = True
    return _verdicts[key]


def _key(program: Program, ending: Ending, inputs: list[Tensor]) -> tuple[Any, ...]:
    return program, ending, inputs[0].device, *(x.dtype for x in inputs)


def _reject(program: Program, ending: Ending, inputs: list[Tensor], reason: str) -> None:
    _verdicts[_key(program, ending, inputs)] = False
    message = "A fused quantizer of %d columns failed on %s: %s. It runs unfused, which is slower."
    logger.warning(message, program.width, inputs[0].device, reason)


def _fault(program: Program, ending: Ending, dtypes: list[torch.dtype], device: torch.device) -> str | None:
    inputs = _seeded_inputs(program, dtypes, device)
    rows, *expected_sides = evaluate(program, inputs, ending.dtype)
    exact = rotate(rows, ending.group)
    tensor_scale = None
    if ending.scheme and ending.is_static:  # The largest values saturate.
        tensor_scale = ending.scheme.fp32_scales(0.9 * _finite(exact).abs().amax().view(1, 1))
    results, sides = kernel.run(program, ending, inputs, tensor_scale)
    for side, expected in zip(sides, expected_sides, strict=True):
        if text := _difference(side.float(), expected.float(), expected.float(), counts_values=True):
            return f"in its side output, {text}"
    actual, expected = ending.values_of(results, program.width, tensor_scale), ending.twin(rows, tensor_scale)
    # Unquantized, one value that crosses a tie moves the last bits of all that are rotated with it.
    return _difference(actual, expected, exact, counts_values=ending.scheme is not None)


def _seeded_inputs(program: Program, dtypes: list[torch.dtype], device: torch.device) -> list[Tensor]:
    """Not the call's own inputs, which in a warm-up may be zeros."""
    generator, inputs = torch.Generator().manual_seed(0), list[Tensor]()
    tokens = max(TOKENS, *(len(step.operands) for step in program.loads.values()))
    for step in program.loads.values():
        shape = SAMPLES, tokens if step.op == LOAD else 1, step.width
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        inputs += values.tensor_split(len(step.operands), 1)
    return [x.contiguous().to(device, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]


def _difference(actual: Tensor, expected: Tensor, exact: Tensor, counts_values: bool) -> str | None:
    """`expected` is `exact`, rounded. A value that crosses a tie moves by twice its rounding error."""
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return "its NaNs and infinities are not the twin's"
    actual, expected, exact = map(_finite, (actual, expected, exact))
    errors, largest = (actual - expected).abs(), exact.abs().amax(1, keepdim=True)
    step = 2.5 * (expected - exact).abs().amax(1, keepdim=True) + torch.finfo(torch.bfloat16).eps * largest
    if (errors > step).any():
        return "a value is off by more than one step"
    counts = (errors > SAME_VALUE * expected.abs() + torch.finfo(torch.float32).eps * largest).sum(1)
    # Where the value that crosses a tie is its row's largest, the scale moves, and the whole row with it.
    if counts_values and counts.sum() - counts.max() > max(MOST_DIFFERING * errors.numel(), 1):
        return f"{counts.sum().item() / errors.numel():.1%} of its values differ from the twin's"
    return None


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
