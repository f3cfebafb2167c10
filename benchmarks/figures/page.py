"""The page's text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby

from benchmarks.table import Table

INTRODUCTION = """\
`make figures` wrote this page in one run, on {machine}. Higher dB is closer.
Between runs, a time can move by a third, and a small peak by more.

The toy is dqc's small trained FLUX, and the UNet is `google/ddpm-cifar10-32`. Measure yours with `dqc compare`.\
"""
PUBLISHED = """\
Nunchaku needs CUDA, so it was not run, and nor were SGLang's quantizers. These are its authors' figures for its method,
SVDQuant, on FLUX.1-dev and a GPU. They are not comparable with any above.

| SVDQuant | LPIPS |
|---|---|
| INT8 | 0.089 |
| NVFP4 | 0.205 |\
"""


def render(machine: str, sections: Mapping[str, Sequence[Table]]) -> str:
    blocks = ["# Figures", INTRODUCTION.format(machine=machine)]
    for heading, tables in sections.items():
        blocks.append(f"## {heading}")
        for _, neighbours in groupby(tables, lambda table: table.subject):
            blocks.append(reduce(Table.joined, neighbours).markdown())
    return "\n\n".join([*blocks, "## Published by others", PUBLISHED]) + "\n"
