from importlib.util import find_spec

import pytest

# `make test-vllm` runs these.
collect_ignore_glob = [] if find_spec("vllm_omni") else ["test_*.py"]


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    from tests.support.vllm_on_cpu import started

    with started(tmp_path_factory.mktemp("vllm") / "rendezvous"):
        yield


@pytest.fixture
def omni(vllm, monkeypatch):
    """Omni has no CPU platform, and all that its FLUX lacks there is a choice of attention."""
    from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
    from vllm_omni.platforms import current_omni_platform

    backend = "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"
    monkeypatch.setattr(
        type(current_omni_platform), "get_diffusion_attn_backend_cls", classmethod(lambda *a, **k: backend)
    )
    monkeypatch.setattr(SDPAImpl, "forward", SDPAImpl.forward_cuda)
