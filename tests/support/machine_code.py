"""Count the quantizer's machine instructions for each value, on an H100 at FLUX's widths."""

import torch

from benchmarks.ahead_of_time import compiling_for
from dqc.backends import BACKENDS
from dqc.quant_methods import spec_for
from tests.support import models

SPECS = models.SPECS | {"mxfp4-rotated": spec_for("mxfp4", rotation=256)}
QUANTIZERS = [(name, 3072) for name in ("fp8", "int8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp4", "nvfp4")]
QUANTIZERS += [("mxfp4-rotated", 3072), ("fp8", 15360), ("int8", 15360)]


def instructions_a_value(name, columns, capability=90):
    with compiling_for(capability) as launches:
        BACKENDS["triton_int8"].quantize(torch.empty(1, columns, dtype=torch.bfloat16), SPECS[name].activations)
    return sum(launch.instructions_per(columns) for launch in launches)


if __name__ == "__main__":
    for name, columns in QUANTIZERS:
        print(f"{name}, {columns} wide: {instructions_a_value(name, columns):.1f}")
