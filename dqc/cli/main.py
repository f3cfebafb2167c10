"""The list of commands."""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dqc import __version__
from dqc.cli.bench import bench
from dqc.cli.compare import compare
from dqc.cli.demo import demo
from dqc.cli.doctor import doctor
from dqc.cli.fit import fit
from dqc.cli.generate import generate
from dqc.cli.inspect import inspect
from dqc.cli.quantize import quantize
from dqc.cli.tune import tune

EXAMPLES: dict[Callable[..., None], str] = {
    generate: 'dqc generate black-forest-labs/FLUX.1-dev --vram 12GB --prompt "a fox in snow" -o fox.png',
    fit: "dqc fit black-forest-labs/FLUX.1-dev --vram 12GB --card rtx4070 -o recipe.yaml",
    quantize: "dqc quantize black-forest-labs/FLUX.1-dev -m fp8 -o out/flux-fp8",
    compare: "dqc compare black-forest-labs/FLUX.1-dev out/flux-fp8 int8 --max-lpips 0.1 -o out/report",
    tune: "dqc tune black-forest-labs/FLUX.1-dev -m mxfp4 --max-lpips 0.1 -o recipe.yaml",
    bench: "dqc bench flux -m fp8 -m int8 --blocks 6 --compile",
    inspect: "dqc inspect out/flux-fp8 --verify",
    doctor: "dqc doctor",
    demo: "dqc demo",
}
STATUSES = "Exit status: 0 done, 1 a quality gate failed, 2 bad input, 3 the run failed."


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep the last of a flag's values, and drop the others."""
        given: list[Any] = self.make_parser(ctx).parse_args(args=list(args))[2]
        for flag, count in Counter(given).items():
            if count == 1 or flag.multiple:
                continue
            if not flag.is_flag:
                ctx.fail(f"{flag.opts[0]} is given {count} times, but takes one value. Keep one.")
            if set(flag.opts) & set(args) and set(flag.secondary_opts) & set(args):
                ctx.fail(f"{flag.opts[0]} and {flag.secondary_opts[0]} contradict each other. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Quantize diffusion models as they load, compile their blocks, and measure what changed.",
    epilog="\n\n".join(["Examples:", *EXAMPLES.values(), STATUSES]),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, example in EXAMPLES.items():
    app.command(cls=_Command, epilog=f"Example: {example}")(command)


@app.callback(invoke_without_command=True)
def _top(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"dqc {__version__}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal has no ×, and must still get the result.
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="dqc")
