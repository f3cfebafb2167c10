"""Compile the trellis kernels for cards that are not here, and count the decoder's instructions for each weight.

Decoding is bound by memory if it needs fewer than the card can issue while it moves that weight's bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.ahead_of_time import CARDS, compiling_for
from benchmarks.table import Table, run
from dqc.kernels.gpu import trellis
from dqc.kernels.gpu.trellis import triton_trellis_matmul
from dqc.quant_methods.trellis_code import RING, TRELLIS_CODES, TrellisCode

# Compute capability -> boost clock in GHz, and memory bandwidth in GB/s.
RATES = {80: (1.41, 2039), 89: (2.52, 1008), 90: (1.755, 3350), 100: (1.9, 8000), 120: (2.41, 1792)}
# Threads whose instructions a multiprocessor issues in each cycle.
LANES = 128
SIDE = 3072


def records(capability: int, code: TrellisCode) -> Iterator[dict[str, Any]]:
    card, (clock, bandwidth) = CARDS[capability], RATES[capability]
    codes = torch.empty(SIDE, SIDE * code.bits // 8, dtype=torch.uint8)
    weight = codes, torch.empty(SIDE, 1), code.levels(codes.device)
    with compiling_for(capability) as launches:
        trellis.decode_into(torch.empty(SIDE, SIDE, dtype=torch.int8), *weight, code.bits)
        if code.bits == 3 + list(CARDS).index(capability) % 4:  # The others, at one width for each card.
            targets = torch.empty(64, RING, dtype=torch.int16)
            trellis.search(targets, targets[:, 0], weight[2], code.bits)
            for dtype, row_scales in ((torch.bfloat16, None), (torch.int8, torch.empty(1, 1))):
                triton_trellis_matmul(
                    torch.empty(1, SIDE, dtype=dtype), row_scales, *weight, None, code.bits, torch.bfloat16
                )
    for launch in launches:
        record = {"card": card.name, "bits": code.bits, "kernel": launch.name, "spilled_bytes": launch.spilled_bytes}
        if launch is launches[0]:
            record["instructions"] = round(launch.instructions_per(SIDE * SIDE), 1)
            record["time_for"] = round(card.multiprocessors * LANES * clock * (1 + code.bits / 8) / bandwidth, 1)
        yield record


def instructions() -> Table:
    rows = {}
    for capability in CARDS:
        for code in TRELLIS_CODES.values():
            decoder, *others = records(capability, code)
            rows[f"{decoder['card']}, {code.bits} bits"] = {
                "Instructions": str(decoder["instructions"]),
                "Time for": str(decoder["time_for"]),
                "Spilled bytes": str(sum(record["spilled_bytes"] for record in (decoder, *others))),
            }
    return Table(method="For each weight, counted in the machine code. Nothing is run.", subject="Card", rows=rows)


if __name__ == "__main__":
    run(instructions)
