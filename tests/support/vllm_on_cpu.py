"""vLLM and vLLM-Omni on a CPU, with gloo on loopback. Import this before either."""

import os
from contextlib import contextmanager

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

import dqc
from dqc.checkpoint.layout import QuantizationConfig, disk_tensors
from tests.support.models import structured_inputs

HEAD = 64
# Kind -> (the layer's own name, its parts' names and heights, their shard ids).
KINDS = {
    "replicated": ("proj", {"proj": 256}, [None]),
    "column": ("proj", {"proj": 256}, [None]),
    "row": ("to_out", {"to_out.0": 256}, [None]),
    "merged": ("w13", {"w1": 256, "w3": 512}, [0, 1]),
    "qkv": ("to_qkv", {"to_q": 256, "to_k": 128, "to_v": 128}, "qkv"),
    "one kv head": ("to_qkv", {"to_q": 256, "to_k": 64, "to_v": 64}, "qkv"),
}


@contextmanager
def started(rendezvous, rank=0, size=1):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(size, rank, f"file://{rendezvous}", rank, "gloo")
        distributed.initialize_model_parallel(size)
        yield


def config_of(**keys):
    return get_quantization_config("dqc")(**keys)


def vllm_layer(kind, columns, config, dtype=torch.float32):
    own, parts, _ = KINDS[kind]
    heights, shared = (
        list(parts.values()),
        {"quant_config": config, "prefix": f"blocks.0.{own}", "params_dtype": dtype, "return_bias": False},
    )
    if own == "to_qkv":
        return linear.QKVParallelLinear(columns, HEAD, heights[0] // HEAD, heights[1] // HEAD, **shared)
    if kind == "merged":
        return linear.MergedColumnParallelLinear(columns, heights, **shared)
    kinds = {
        "replicated": linear.ReplicatedLinear,
        "column": linear.ColumnParallelLinear,
        "row": linear.RowParallelLinear,
    }
    return kinds[kind](columns, heights[0], **shared)


class Parts(torch.nn.Module):
    """The same layer as diffusers has it."""

    def __init__(self, kind, columns):
        super().__init__()
        torch.manual_seed(0)
        self.names = [f"blocks.0.{name}" for name in KINDS[kind][1]]
        self.blocks = torch.nn.ModuleList([torch.nn.ModuleDict()])
        for name, height in KINDS[kind][1].items():
            layer = torch.nn.Linear(columns, height)
            self.blocks[0][name.removesuffix(".0")] = torch.nn.Sequential(layer) if name.endswith(".0") else layer

    def forward(self, input):
        return [self.get_submodule(name)(input) for name in self.names]


def served(kind, columns, recipe, is_stored):
    """vLLM's layer, loaded as its models load, and dqc's own."""
    ours, recipe = Parts(kind, columns), dqc.Recipe.of(recipe)
    tensors = disk_tensors(ours)
    dqc.quantize(ours, recipe, inputs=structured_inputs(columns) if recipe.spec.is_calibrated else None)
    keys = QuantizationConfig.of(ours).to_dict() if is_stored else recipe.to_dict()
    layer = vllm_layer(kind, columns, config_of(**keys))
    for name, tensor in reversed((disk_tensors(ours) if is_stored else tensors).items()):
        owner, _, field = name.rpartition(".")
        parameter, shard_id = getattr(layer, field), KINDS[kind][2][ours.names.index(owner)]
        parameter.weight_loader(parameter, tensor, *([] if shard_id is None else [shard_id]))
    layer.quant_method.process_weights_after_loading(layer)
    return layer, ours
