"""What the compiler makes of the kernels for an H100, at FLUX's widths. Prints JSON lines."""

import json
import re

import torch

from benchmarks.ahead_of_time import compiling_for
from dqc.backends import BACKENDS
from dqc.quant_methods import spec_for
from tests.support import models

MATMULS = {
    "int8": ("triton_int8", "persistent_int8", "overlapped_int8"),
    "fp8": ("triton_fp8", "persistent_fp8"),
    "fp8-block": ("triton_block_fp8",),
}
QUANTIZERS = [(name, 3072) for name in ("fp8", "int8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp4", "nvfp4")]
QUANTIZERS += [("mxfp4-rotated", 3072), ("fp8", 15360), ("int8", 15360)]
SPECS = models.SPECS | {"mxfp4-rotated": spec_for("mxfp4", rotation=256)}


def matmuls():
    x = torch.empty(256, 3072, dtype=torch.bfloat16)
    for name, backend in ((name, backend) for name, backends in MATMULS.items() for backend in backends):
        with compiling_for(90, every_tiling=True) as launches:
            BACKENDS[backend].linear(
                x, SPECS[name].activations, SPECS[name].weights.empty(256, 3072, "cpu"), x[0, :256]
            )
        for launch in (own for own in launches if "ROWS" in own.constants):
            # How many groups of matrix instructions each wait lets run on.
            left_running = re.findall(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", launch.sass)
            facts = {"spilled": launch.spilled_bytes, "shared": launch.shared_bytes, "overlaps": "1" in left_running}
            yield {"backend": backend, "tma": launch.instructions["UTMALDG"] > 0, **facts}


def quantizers():
    for name, columns in QUANTIZERS:
        with compiling_for(90) as launches:
            BACKENDS["triton_int8"].quantize(torch.empty(1, columns, dtype=torch.bfloat16), SPECS[name].activations)
        yield {"quantizer": f"{name} {columns}", "each": sum(launch.instructions_per(columns) for launch in launches)}


if __name__ == "__main__":
    for record in (*matmuls(), *quantizers()):
        print(json.dumps(record))
