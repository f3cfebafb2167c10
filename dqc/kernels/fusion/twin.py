"""A program in plain torch: what its kernel is held to, and what runs in place of one that fails."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, STORE, Program

# Each step makes an FP32 tensor, so a video's rows are taken a few at a time.
VALUES_AT_ONCE = 1 << 24
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "exp2": torch.exp2,
    "erf": torch.erf,
    "rsqrt": torch.rsqrt,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "round_to_bfloat16": lambda values: values.bfloat16().float(),
    "round_to_float16": lambda values: values.half().float(),
    MEAN: lambda values: values.mean(-1, keepdim=True),
    CONCAT: lambda *parts: torch.cat(parts, -1),
    STORE: lambda values: values,
}


def evaluate(program: Program, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The rows, and then the side outputs, each as [samples × tokens, columns]."""
    samples, tokens = program.extent(inputs)
    wanted = [len(program.steps) - 1, *program.stores]
    outputs = [inputs[0].new_empty(samples, tokens, program.steps[index].width, dtype=dtype) for index in wanted]
    loaded = {index: _joined([inputs[part] for part in step.operands]) for index, step in program.loads.items()}
    length = max(VALUES_AT_ONCE // (samples * program.width), 1)
    for start in range(0, tokens, length):
        run = slice(start, start + length)
        known = {index: x[:, run] if program.steps[index].op == LOAD else x for index, x in loaded.items()}
        for output, values in zip(outputs, _compute(program, known, wanted), strict=True):
            output[:, run] = values
    return [output.flatten(0, 1) for output in outputs]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _compute(program: Program, loaded: dict[int, Tensor], wanted: list[int]) -> list[Tensor]:
    device = next(iter(loaded.values())).device
    last_reader = dict.fromkeys(wanted, len(program.steps))
    for index, step in reversed(list(enumerate(program.steps))):
        if index in last_reader and step.op in OPERATIONS:
            last_reader = dict.fromkeys(step.operands, index) | last_reader
    values: dict[int, Tensor] = {}
    for index in sorted(last_reader):
        step = program.steps[index]
        if step.op in (LOAD, BROADCAST):
            values[index] = loaded[index].float()
        elif step.op == CONSTANT:
            values[index] = torch.full((), step.constant, dtype=torch.float32, device=device)
        else:
            values[index] = OPERATIONS[step.op](*(values[operand] for operand in step.operands))
        values = {other: tensor for other, tensor in values.items() if last_reader[other] > index}
    return [values[index] for index in wanted]
