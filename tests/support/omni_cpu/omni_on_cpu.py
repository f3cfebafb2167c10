"""Plugins with which vLLM-Omni's whole server runs on a CPU. Put this folder on PYTHONPATH."""

import os
from functools import partial


def platform_name():
    return "omni_cpu_platform.Platform"


def keep_small_and_local():
    """The warm-up picture shrinks to the toy's size, and a free port is not probed for on every interface."""
    from vllm_omni.diffusion import data
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine

    make_request = DiffusionEngine._make_dummy_request
    DiffusionEngine._make_dummy_request = lambda engine, **keys: make_request(
        engine, **keys | {"height": 64, "width": 64}
    )
    data.is_port_available = lambda port: True
    if backend := os.environ.get("OMNI_ON_CPU_COMPILER"):
        import torch

        torch.compile = partial(torch.compile, backend=backend)
    if os.environ.get("OMNI_ON_CPU_SHORT_SPARSE"):
        note_short_sparse_calls()


def note_short_sparse_calls():
    import pytest

    from dqc.backends.attention.sparse_kernels import SparseReference
    from dqc.errors import warn_once
    from tests.support.omni_pipelines import short_attention_is_sparse

    def noting(kernel, operands, sparsity):
        warn_once(f"Process {os.getpid()} attends sparsely over {sparsity.is_picture.sum()} tokens")
        return attend(kernel, operands, sparsity)

    short_attention_is_sparse(pytest.MonkeyPatch())
    attend, SparseReference.attend = SparseReference.attend, noting
