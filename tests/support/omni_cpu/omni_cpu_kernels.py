import torch
from torch.nn import functional as F


def supply_cpu_kernels():
    """vLLM's wheel is built for CUDA, so torch stands in for the few CPU kernels that the models call."""
    from vllm.model_executor.layers import utils

    def gated(out, both):
        gate, values = both.chunk(2, dim=-1)
        out.copy_(F.silu(gate) * values)

    torch.ops._C.silu_and_mul = gated
    torch.ops._C.gelu_new = lambda out, values: out.copy_(F.gelu(values, approximate="tanh"))
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **unused: setattr(layer, "cpu_linear", F.linear)
