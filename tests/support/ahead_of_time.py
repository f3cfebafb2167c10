"""Compile what the real launchers would launch, with every tiling, for cards that are not here. Prints JSON lines."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dqc.backends import BACKENDS, Problem, hardware
from dqc.kernels.gpu import launch, quantize
from tests.support.models import SPECS

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
CASES = [
    ("triton_int8", "int8", 512),
    ("triton_fp8", "fp8", 512),
    *(("triton_mx", name, 512) for name in ("mxfp8", "mxfp4", "mxfp4-floor-mxfp8")),
    *(("triton_unpacking", name, 512) for name in ("fp8", "mxfp4")),
    *(("triton_unpacking", name, 1) for name in ("int8-weight-only", "nvfp4")),
]


class Compiler:
    """Stands where a kernel would be launched."""

    def __init__(self, facts, kernel, tilings=(None,)):
        self.facts, self.kernel, self.tilings = facts, kernel, tilings

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **constants):
        for tiling in self.tilings:
            options = tiling.config().all_kwargs() if tiling else {}
            compiled = self.kernel.warmup(*arguments, grid=(1,), **constants, **options)
            products = set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*", compiled.asm["ptx"]))
            record = {
                "kernel": self.kernel.__name__,
                "tiling": tiling,
                "shared": compiled.metadata.shared,
                "instructions": sorted(products),
            }
            print(json.dumps(self.facts | record), flush=True)


def compile_for(card):
    target = GPUTarget("cuda", card, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: card, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    hardware.cuda_capability = lambda device: divmod(card, 10)
    for backend, name, rows in CASES:
        spec, facts = SPECS[name], {"card": card, "backend": backend, "spec": name}
        if BACKENDS[backend].refusal(Problem(spec, 256, 3072, torch.bfloat16, torch.device("cpu"))):
            continue
        launch.tilings_for = lambda tilings, device: [t for t in tilings if t.needs <= SHARED_MEMORY[card]]
        launch._tuned = lambda kernel, tilings, facts=facts: Compiler(facts, kernel, tilings)
        quantize.launch = lambda kernel, grid, *a, facts=facts, **k: Compiler(facts, kernel).compile(*a, **k)
        x, weight = torch.zeros(rows, 3072, dtype=torch.bfloat16), spec.weights.empty(256, 3072, "cpu")
        BACKENDS[backend].linear(x, spec.activations, weight, x.new_zeros(256))


if __name__ == "__main__":
    for card in sys.argv[1:]:
        compile_for(int(card))
