"""dqc's backend in Omni's own `Attention`, on a platform whose default kernel is not SDPA."""

from types import SimpleNamespace

import pytest
import torch

import dqc
import tests.support.vllm_on_cpu  # noqa: F401
from dqc.backends.attention import HOSTS
from dqc.backends.attention.problem import Operands, exact_attention

pytestmark = pytest.mark.usefixtures("omni")


@pytest.fixture
def layer(monkeypatch):
    """Its platform's default stands for FlashAttention, and keeps the metadata of each call."""
    from vllm_omni.diffusion.attention import layer as omni
    from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl

    from dqc.integrations.vllm import attention as dqc_omni

    class Flash(SDPAImpl):
        def forward(self, query, key, value, attn_metadata=None):
            calls.append(attn_metadata)
            return self.forward_cuda(query, key, value, attn_metadata)

    calls = []
    default = type("Default", (SDPABackend,), {"get_name": lambda: "FLASH_ATTN", "get_impl_cls": lambda: Flash})
    monkeypatch.setattr(dqc_omni, "get_attn_backend_for_role", lambda *unused, **keys: (default, None))
    monkeypatch.setattr(omni, "get_attn_backend_for_role", lambda **keys: (dqc_omni.DqcAttentionBackend, None))
    return SimpleNamespace(backend=omni.Attention(2, 32, causal=False, softmax_scale=0.2).attention, calls=calls)


def test_an_ignored_layer_keeps_omnis_default_kernel_for_what_that_takes(layer):
    tensors = torch.randn(3, 1, 9, 2, 32, dtype=torch.bfloat16)
    layer.backend.forward(*tensors)
    assert len(layer.calls) == 1
    layer.backend.forward(*tensors.float())
    layer.backend.forward(*tensors, SimpleNamespace(attn_mask=torch.ones(1, 1, 9, 9, dtype=torch.bool)))
    assert len(layer.calls) == 1


def test_omnis_default_kernel_is_the_one_that_a_quantized_layer_races(layer, monkeypatch):
    def run_the_host(query, key, value, mask, is_causal, scale, mode, host):
        operands = Operands(query, key, value, mask, is_causal, scale)
        assert HOSTS[host].label == "vLLM-Omni's FLASH_ATTN (exact)"
        torch.testing.assert_close(HOSTS[host].attend(operands, mode), exact_attention(operands))

    monkeypatch.setattr("dqc.integrations.vllm.attention.quantized_attention", run_the_host)
    layer.backend.mode, mask = "int8", (torch.arange(9) < 7)[None]
    layer.backend.forward(*torch.randn(3, 1, 9, 2, 32, dtype=torch.bfloat16), SimpleNamespace(attn_mask=mask))
    (metadata,) = layer.calls
    assert torch.equal(metadata.attn_mask, mask)


def test_ring_parallelism_is_refused():
    from dqc.integrations.vllm.attention import select_backend

    with pytest.raises(dqc.DqcError, match="--ulysses-degree"):
        select_backend(SimpleNamespace(parallel_config=SimpleNamespace(ring_degree=2)))
