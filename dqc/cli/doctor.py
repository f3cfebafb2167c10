"""dqc doctor"""

from __future__ import annotations

from rich.console import Console

from dqc.cli import options
from dqc.cli.printing import print_table
from dqc.cli.session import session


def doctor(device: options.Device = None, as_json: options.Json = False, debug: options.Debug = False) -> None:
    """Show which methods are native on this machine, check each kernel, and look for what dqc needs."""
    with session(as_json, debug) as current:
        from dqc.backends.hardware import best_device, parse_device
        from dqc.tools.doctor import examine

        health = examine(parse_device(device or best_device()))

        def for_people(console: Console) -> None:
            rows = (
                [
                    entry.method,
                    entry.kernel,
                    "native" if entry.native else f"emulated: {entry.why_not_native}",
                    ", ".join(
                        f"{name} {f'FAILED ({fault})' if fault else 'ok'}" for name, fault in entry.checks.items()
                    ),
                ]
                for entry in health.methods
            )
            print_table(console, ["Method", "Kernel", "Runs", "Self-checks"], rows)
            facts = {
                "Inductor patch": health.inductor_patch,
                "C++ compiler": health.cxx_compiler,
                "LPIPS": health.lpips,
            }
            for name, value in (health.environment | facts | {"cache": health.cache}).items():
                console.print(f"{name:15} {value}", soft_wrap=True)

        current.show(health.model_dump(mode="json"), for_people)
