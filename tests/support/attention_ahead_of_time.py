"""Run without TRITON_INTERPRET: compile the attention kernels for five generations of card, and print a record each."""

import json
import re

import torch

from benchmarks.ahead_of_time import compiling_for
from dqc.backends.attention_check import AttentionProblem

BF16, FP16, CPU = torch.bfloat16, torch.float16, torch.device("cpu")
# Between them: both modes on every card that takes them, and every width class, mask and tiling.
CASES = (
    (80, AttentionProblem("int8", FP16, CPU, 64, 64, (FP16, True))),
    (89, AttentionProblem("int8", BF16, CPU, 128, 128, (torch.bool, False))),
    (89, AttentionProblem("fp8", BF16, CPU, 160, 160, None, True)),
    (90, AttentionProblem("int8", BF16, CPU, 128, 128)),
    (90, AttentionProblem("fp8", BF16, CPU, 128, 128)),
    (100, AttentionProblem("int8", BF16, CPU, 64, 64)),
    (100, AttentionProblem("fp8", BF16, CPU, 128, 128)),
    (120, AttentionProblem("int8", BF16, CPU, 256, 256)),
    (120, AttentionProblem("fp8", FP16, CPU, 24, 24)),
)

for card, problem in CASES:
    with compiling_for(card) as launches:
        for kernel in problem.kernels():
            kernel(*problem.operands(2, 256, 256))
    for launch in launches:
        record = {"card": card, "mode": problem.mode, "kernel": launch.name, "spilled": launch.spilled_bytes}
        matmuls = sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", launch.ptx)))
        print(json.dumps(record | {"matmuls": matmuls, "room": launch.card.shared_bytes - launch.shared_bytes}))
