from importlib.util import find_spec

import pytest
import torch

# `make test-vllm` runs these.
collect_ignore_glob = [] if find_spec("vllm_omni") else ["test_*.py"]
DEVICE_ANSWERS = {"get_torch_device": torch.device("cpu"), "is_initialized": False, "is_available": False}


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    from tests.support.vllm_on_cpu import started

    with started(tmp_path_factory.mktemp("vllm") / "rendezvous"):
        yield


@pytest.fixture
def omni(vllm, monkeypatch):
    """Omni has no CPU platform, and its pipelines lack only a device, a choice of attention and groups of one there."""
    from vllm.distributed import get_pp_group
    from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
    from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
    from vllm_omni.platforms import current_omni_platform

    monkeypatch.setattr("vllm_omni.diffusion.data.is_port_available", lambda port: True)  # It binds every interface.
    monkeypatch.setattr(
        type(current_omni_platform),
        "get_diffusion_attn_backend_cls",
        classmethod(lambda *a, **k: DiffusionAttentionBackendEnum.TORCH_SDPA.get_path()),
    )
    for question, answer in DEVICE_ANSWERS.items():
        monkeypatch.setattr(type(current_omni_platform), question, lambda *unused, answer=answer: answer, raising=False)
    for group in ("_PP", "_CFG", "_WORLD"):
        monkeypatch.setattr(f"vllm_omni.diffusion.distributed.parallel_state.{group}", get_pp_group())
    monkeypatch.setattr(SDPAImpl, "forward", SDPAImpl.forward_cuda)
