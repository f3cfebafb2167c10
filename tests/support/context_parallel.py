"""Run on two ranks: a quantized FLUX with its tokens split over the ranks, against itself whole."""

import json

import diffusers
import pytest
import torch
from torch import distributed

import dqc
from dqc.backends.attention import sparse
from tests.support.models import flux, relative_error, run_flux
from tests.support.sparse import reference_always_wins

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

# Ulysses gives attention each rank's text and picture in turn, and half of the heads.
sparse.LEAST_TOKENS, model = 300, flux()
reference_always_wins(pytest.MonkeyPatch())
dqc.quantize(model, {"method": "none", "sparse_attention": 0.25})
torch.manual_seed(0)
inputs = {"hidden_states": torch.randn(1, 350, 16), "encoder_hidden_states": torch.randn(1, 8, 32)}
inputs |= {"pooled_projections": torch.randn(1, 16), "timestep": torch.ones(1), "txt_ids": torch.zeros(8, 3)}
inputs["img_ids"] = torch.cat([torch.arange(350)[:, None] >= 330, torch.randn(350, 2)], 1)
inputs["return_dict"] = False
expected = model(**inputs)[0]
result["sparse against exact"] = relative_error(expected, flux()(**inputs)[0])
model.set_attention_backend("native")
model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
result["sparse"] = relative_error(model(**inputs)[0], expected)
if distributed.get_rank() == 0:
    print(json.dumps(result))
distributed.destroy_process_group()
