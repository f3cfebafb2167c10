"""Run on two ranks: a quantized FLUX with its tokens split over the ranks, against itself whole."""

import json

import diffusers
import torch
from torch import distributed

import dqc
from tests.support.models import flux, relative_error, run_flux

torch.set_grad_enabled(False)
# diffusers takes an accelerator for granted.
torch._C._get_accelerator, torch.accelerator.device_count = lambda: torch.device("cpu"), lambda: 1
distributed.init_process_group("gloo")
model, result = flux(), {}
dqc.quantize(model, {"method": "int8", "attention": "int8", "overrides": {"*.ff.*": "mxfp8"}})
expected = run_flux(model, 20, 8)
model.set_attention_backend("native")
model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
with model.transformer_blocks[0].attn.to_q.register_forward_pre_hook(
    lambda layer, inputs: result.update({"tokens on a rank": inputs[0].shape[1]})
):
    result["eager"] = relative_error(run_flux(model, 20, 8), expected)
dqc.compile_blocks(model, backend="eager")
result["compiled"] = relative_error(run_flux(model, 20, 8), expected)
if distributed.get_rank() == 0:
    print(json.dumps(result))
distributed.destroy_process_group()
