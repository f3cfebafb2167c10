"""dqc doctor"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from dqc.cli import options
from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import session

if TYPE_CHECKING:
    from dqc.tools.doctor import Health


def doctor(
    device: options.Device = None,
    retry: Annotated[bool, Option("--retry", help="Give kernels that once hung or crashed another chance.")] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Check and time each method on this machine, and look for what dqc needs."""
    with session(as_json, debug) as current:
        from dqc.backends.hardware import best_device, parse_device
        from dqc.kernels.probation import pardon_all
        from dqc.tools.doctor import examine

        if retry:
            pardon_all()
        health = examine(parse_device(device or best_device()))
        current.show(health.model_dump(mode="json"), lambda console: _print_health(console, health))


def _print_health(console: Console, health: Health) -> None:
    rows = (
        [
            entry.method,
            entry.kernel,
            "native" if entry.native else f"emulated: {entry.why_not_native}",
            "" if entry.relative_time is None else f"{entry.relative_time:.2f}×",
            _checks(entry.checks),
        ]
        for entry in health.methods
    )
    print_table(console, ["Method", "Kernel", "Runs", "Time over unquantized", "Self-checks"], rows)
    facts = {
        "For speed, use": health.recommended_method or "no method, since none is native",
        "Attention": _checks(health.attention) or "no quantized kernel runs on this device",
        "Inductor patch": health.inductor_patch,
        "C++ compiler": health.cxx_compiler,
        "LPIPS": health.lpips,
        "cache": health.cache,
    }
    for name, value in (health.environment | facts).items():
        console.print(f"{name:15} {value}", soft_wrap=True)
    print_notes(console, health.notes)


def _checks(faults: dict[str, str | None]) -> str:
    return ", ".join(f"{name} FAILED ({fault})" if fault else f"{name} ok" for name, fault in faults.items())
