"""Compile what the real launchers would launch, with every tiling, for cards that are not here. Prints JSON lines."""

import json
import re
import sys

import torch

from benchmarks.ahead_of_time import CARDS, compiling_for
from dqc.backends import BACKENDS, Problem, hardware
from tests.support.models import SPECS

SHARED_MEMORY = {capability: card.shared_bytes for capability, card in CARDS.items()}
CASES = [
    ("triton_int8", "int8", 512),
    ("triton_fp8", "fp8", 512),
    *(("triton_mx", name, 512) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(("triton_unpacking", name, 512) for name in ("fp8", "mxfp4")),
    *(("triton_unpacking", name, 1) for name in ("int8-weight-only", "nvfp4")),
]


def describe(launch):
    products = set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*", launch.ptx))
    tiling = [launch.constants[name] for name in ("ROWS", "CHANNELS") if name in launch.constants]
    return {"kernel": launch.name, "tiling": tiling, "shared": launch.shared_bytes, "instructions": sorted(products)}


def compile_for(card):
    hardware.cuda_capability = lambda device: divmod(card, 10)
    for backend, name, rows in CASES:
        spec = SPECS[name]
        if BACKENDS[backend].refusal(Problem(spec, 256, 3072, torch.bfloat16, torch.device("cpu"))):
            continue
        x, weight = torch.zeros(rows, 3072, dtype=torch.bfloat16), spec.weights.empty(256, 3072, "cpu")
        with compiling_for(card, every_tiling=True) as launches:
            BACKENDS[backend].linear(x, spec.activations, weight, x.new_zeros(256))
        for launch in launches:
            print(json.dumps({"card": card, "backend": backend, "spec": name} | describe(launch)), flush=True)


if __name__ == "__main__":
    for card in sys.argv[1:]:
        compile_for(int(card))
