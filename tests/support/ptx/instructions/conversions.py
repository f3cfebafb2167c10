"""`cvt`, between any two of the integers and floats."""

import numpy as np

from tests.support.ptx.formats import GRIDS, ROUNDINGS, encode, flush_subnormals
from tests.support.ptx.instructions.table import instruction

TO_WHOLE = {f"{name}i": function for name, function in ROUNDINGS.items()}


@instruction("cvt", modifiers=f"{' '.join([*ROUNDINGS, *TO_WHOLE])} ftz sat satfinite")
def convert(opcode):
    target, source_type = opcode.types
    to_whole = opcode.choice(TO_WHOLE)
    rounding = opcode.choice({name: name for name in ROUNDINGS}, "rn")

    def execute(warp, result, *sources):
        if len(sources) == 2:  # The first goes in the upper half.
            values = np.stack([warp.read_numbers(source, source_type) for source in sources[::-1]], 1).ravel()
        else:
            values = warp.read_numbers(sources[0], source_type)
        if "ftz" in opcode.modifiers:
            values = flush_subnormals(values)
        if to_whole:
            values = to_whole(values)
        if target.is_float:
            warp.write(result, encode(_limited(values, opcode), target, rounding))
        elif source_type.is_float or "sat" in opcode.modifiers:
            limits = np.iinfo(target.dtype)
            warp.write(result, np.nan_to_num(values.astype("g")).clip(limits.min, limits.max).astype(target.dtype))
        else:
            warp.write(result, values.astype(target.dtype))

    return execute


def _limited(values, opcode):
    target, source_type = opcode.types
    if not source_type.is_float:
        values = values.astype("f8")
    if "sat" in opcode.modifiers:
        return np.nan_to_num(values).clip(0, 1)
    if "satfinite" in opcode.modifiers:
        return values.clip(-GRIDS[target.element].largest, GRIDS[target.element].largest)
    return values
