"""dqc inspect --against"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import GATE_FAILED, Session

if TYPE_CHECKING:
    from dqc.checkpoint.location import HubOptions
    from dqc.tools.audit.schema import Audit, LayerAudit


def show_audit(
    current: Session, file: str, base: str, hub: HubOptions, lora: list[str] | None, every_layer: bool
) -> None:
    from dqc.tools.audit.run import audit

    result = audit(file, base, hub, lora)
    current.show(result.model_dump(mode="json"), lambda console: _print(console, result, every_layer))
    if not result.passed:
        raise typer.Exit(GATE_FAILED)


def _print(console: Console, result: Audit, every_layer: bool) -> None:
    """Sound layers of one format share a row, which shows their worst. Faulty ones come last, each by name."""
    groups: dict[tuple[str, bool], list[LayerAudit]] = {}
    for layer in sorted(result.layers, key=lambda layer: layer.is_faulty):
        key = layer.name if every_layer or layer.is_faulty else layer.format
        groups.setdefault((key, layer.is_excused), []).append(layer)
    print_table(console, ["Layers", "Format", "Error", "Expected", "Verdict"], map(_row, groups.values()))
    print_notes(console, result.notes)
    total, faulty = len(result.layers), sum(layer.is_faulty for layer in result.layers)
    if faulty:
        verdict = f"Failed: {faulty} of {total} tensors {'is' if faulty == 1 else 'are'} too far off for the format."
    elif excused := sum(layer.is_excused for layer in result.layers):
        verdict = f"Passed, but {excused} of {total} tensors could not be checked without their LoRA."
    else:
        verdict = f"Passed: all {total} tensors are as close to the base as their formats allow."
    console.print(verdict, style="bold", soft_wrap=True)


def _row(layers: list[LayerAudit]) -> list[str]:
    worst = max(layers, key=lambda layer: layer.error or 0)
    name = worst.name if len(layers) == 1 else f"{len(layers)} like {re.sub(r'[.][0-9]+[.]', '.*.', worst.name)}"
    verdict = "ok" if worst.finding is None else "a recorded LoRA" if worst.is_excused else worst.finding.text
    error = "NaN" if worst.error is None else f"{worst.error:.2%}"
    return [name, worst.format, error, f"{worst.expected:.2%}", verdict]
