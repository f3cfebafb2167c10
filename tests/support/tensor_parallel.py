"""One of two vLLM ranks. For each case it prints its error against the dense layer, and that of dqc's own layer."""

import json
import sys

import torch

from tests.support.models import EVERY_TECHNIQUE, relative_error, structured_inputs
from tests.support.vllm_on_cpu import KINDS, Parts, served, started

RENDEZVOUS, RANK = sys.argv[1], int(sys.argv[2])
PLAIN = ["int8", "fp8", "mxfp4", "nvfp4"]
CALIBRATED = [{"method": "mxfp4", **EVERY_TECHNIQUE}, {"method": "nvfp4", "static_activations": True}]
CASES = [(kind, 512, recipe, False) for kind in KINDS for recipe in PLAIN]
CASES += [(kind, 512, recipe, True) for kind in KINDS for recipe in PLAIN + CALIBRATED]
# An even split would cut a rotation group, or an MX block.
CASES += [
    ("row", columns, recipe, is_stored)
    for columns, recipe in ((768, "int8"), (160, "mxfp4"))
    for is_stored in (False, True)
]
CASES += [("row", 768, CALIBRATED[0], True), ("row", 512, {"method": "fp8", "granularity": "block"}, True)]
# A trellis code is cut between its rings: evenly, after an exchange of inputs, and with a short ring at the end.
CASES += [("qkv", 512, "w4a8", True), ("row", 512, "w3a8", True), ("row", 512, "w4a8", False)]
CASES += [("row", 768, "w5a8", True), ("row", 320, "w6a8", True)]


def share(kind, outputs):
    whole = [kind in ("replicated", "row") or (kind == "one kv head" and number > 0) for number in range(len(outputs))]
    return torch.cat([y if is_whole else y.chunk(2, -1)[RANK] for y, is_whole in zip(outputs, whole, strict=True)], -1)


with started(RENDEZVOUS, RANK, 2), torch.no_grad():
    for case in CASES:
        kind, columns, *_ = case
        x, (layer, ours) = structured_inputs(columns, 9)[-1]["input"], served(*case)
        dense = share(kind, Parts(kind, columns)(x))
        result = layer(x.chunk(2, -1)[RANK].contiguous() if kind == "row" else x)
        print("RESULT", json.dumps([case, relative_error(result, dense), relative_error(share(kind, ours(x)), dense)]))
