"""Where a plan gains no speed on its device, by how much, and what would be faster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from dqc.backends import hardware, native_methods
from dqc.backends.choice import recommended_method
from dqc.backends.race import SLOWER
from dqc.backends.refusals import missing_triton
from dqc.models.roles import Role
from dqc.plan import LayerPlan


def speed_notes(rows: Iterable[LayerPlan], device: torch.device) -> Iterator[str]:
    matmuls = [row for row in rows if row.spec and (row.role is not Role.CONVOLUTION or row.spec.layout != "dense")]
    yield from _emulation(matmuls, device)
    yield from _slowness(matmuls, device)
    if hardware.is_geforce(device) and any(row.method == "fp8" and not row.emulated for row in matmuls):
        yield "A GeForce multiplies INT8 at twice its rate for FP8, so int8 is likely to be faster than fp8."
    if matmuls and (note := missing_triton(device)):
        yield note


def _emulation(rows: Sequence[LayerPlan], device: torch.device) -> Iterator[str]:
    if emulated := {row.method for row in rows if row.spec and row.spec.activations and row.emulated}:
        faster = [method for method in native_methods(device) if method not in emulated]
        cure = f"{' or '.join(faster)} would be faster." if faster else "No other method runs natively on it."
        yield f"{', '.join(sorted(emulated))}: emulated on this device, which saves memory but not time. {cure}"


def _slowness(rows: Sequence[LayerPlan], device: torch.device) -> Iterator[str]:
    timed: defaultdict[str, list[LayerPlan]] = defaultdict(list)
    for row in rows:
        if row.relative_time is not None:
            timed[row.label].append(row)
    for label, layers in timed.items():
        if not (slow := [row.relative_time for row in layers if row.relative_time and row.relative_time > SLOWER]):
            continue
        factors = " to ".join(dict.fromkeys(f"{time:.1f}" for time in (min(slow), max(slow))))
        cure, method = "They would be faster under `ignore`", recommended_method(device)
        # Modulation is weight-only under every method.
        if method not in (None, label) and any(row.role is not Role.MODULATION for row in layers):
            cure += f", and are likely to be in {method}"
        yield (
            f"{label}: {len(slow)} of {len(layers)} layers take {factors}× as long as unquantized on this device. "
            f"{cure}. `dqc doctor` times each method."
        )
