"""What a plan's reader should know of a model that stays large, and the cure."""

from __future__ import annotations

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from dqc.io.sizes import format_bytes
from dqc.models.components import qualified
from dqc.plan import ComponentSize, LayerPlan
from dqc.planning.selection import Decision

# 8 bits in place of 16 leave a little over half.
LARGE_SHARE = 0.6
GROUPS_NAMED = 4


def fp32_notes(rows: Sequence[LayerPlan]) -> Iterator[str]:
    if any(row.spec and row.source_bytes == 4 * math.prod(row.shape) for row in rows):
        yield "The model computes in FP32. For a GPU, pass --dtype bfloat16 (dtype=torch.bfloat16)."


def size_notes(size: ComponentSize, rows: Sequence[LayerPlan], decisions: Mapping[str, Decision]) -> Iterator[str]:
    """For a model that was quantized and stays large: where its bytes are, and the overrides that would take them."""
    methods = Counter(row.method for row in rows if row.spec)
    if not methods or size.bytes <= LARGE_SHARE * size.source_bytes:
        return
    left = [row for row in rows if not row.spec]
    note = f"{size.name or 'The model'} keeps {size.bytes / size.source_bytes:.0%} of its size."
    if reasons := _bytes_by(left, lambda row: row.why).most_common(2):
        note += f" Unquantized: {'; '.join(f'{format_bytes(count)}, {why}' for why, count in reasons)}."
    selectable = [row for row in left if row.name in decisions and decisions[row.name].can_be_overridden]
    groups = _bytes_by(selectable, _pattern_for).most_common(GROUPS_NAMED)
    method = methods.most_common(1)[0][0]
    if overrides := {pattern: method for pattern, count in groups if count >= 0.02 * size.source_bytes}:
        yield f"{note} To shrink it, add `overrides: {json.dumps(overrides)}` to a recipe, and check with dqc compare."
    else:
        yield f"{note} To shrink it, ignore fewer layers, or choose a method with fewer bits."


def _bytes_by(rows: Sequence[LayerPlan], key: Callable[[LayerPlan], str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for row in rows:
        totals[key(row)] += row.bytes
    return totals


def _pattern_for(row: LayerPlan) -> str:
    """The layer and its like in every other block: up_blocks.1.resnets.0.conv1 gives up_blocks.*.resnets.*.conv*."""
    return qualified(row.component, re.sub(r"\d+", "*", glob.escape(row.name)))
