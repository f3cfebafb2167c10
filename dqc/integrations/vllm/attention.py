"""dqc's quantized and sparse attention, as a backend of vLLM-Omni's `Attention`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum, register_diffusion_backend
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl
from vllm_omni.diffusion.attention.selector import get_attn_backend_for_role
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.data import AttentionSpec
from vllm_omni.diffusion.model_metadata import get_diffusion_model_metadata

from dqc.backends.attention import HOSTS, TORCH, HostKernel, quantized_attention
from dqc.backends.attention.problem import SIXTEEN_BITS, Operands
from dqc.errors import DqcError
from dqc.speedups.sparse_calls import attention_of_this_call

# A plugin cannot add an attention backend to Omni's registry, but can replace one. Every platform accepts this one,
# and for it models put all their masking into the mask.
NAME = DiffusionAttentionBackendEnum.TORCH_SDPA


class DqcAttentionImpl(SDPAImpl):
    """Omni's own choice, such as FlashAttention 3, still runs each layer that stays exact, and races in the others."""

    mode, is_sparse = "none", False

    def __init__(self, head_size: int, prefix: str = "", role: str = "self", **settings: Any) -> None:
        super().__init__(head_size=head_size, **settings)
        backend = _default_backend(role, head_size)
        settings |= {"backend_explicit": False}
        self.default = backend.get_impl_cls()(head_size=head_size, prefix=prefix, role=role, **settings)
        self.default_takes_masks = backend.supports_attention_mask()
        # Layers that are built alike share a race.
        self.host = repr((backend.get_name(), head_size, role, settings))
        HOSTS[self.host] = HostKernel(f"vLLM-Omni's {backend.get_name()} (exact)", self._attend_by_default)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """Each is [batch, tokens, heads, width]."""
        mask = attn_metadata and attn_metadata.attn_mask
        is_of_keys = mask is not None and mask.shape == (len(key), key.shape[1])
        suits_default = query.dtype in SIXTEEN_BITS and (mask is None or (is_of_keys and self.default_takes_masks))
        if self.mode == "none" and not self.is_sparse:
            exact = self.default.forward if suits_default else self.forward_cuda
            return exact(query, key, value, attn_metadata)
        if mask is not None:
            mask = mask.bool()[:, None, None] if is_of_keys else mask.view((1, 1, *mask.shape)[-4:])
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        host = self.host if suits_default else TORCH
        attend = attention_of_this_call if self.is_sparse else quantized_attention
        return attend(query, key, value, mask, self.causal, self.softmax_scale, self.mode, host)

    def _attend_by_default(self, operands: Operands) -> Tensor:
        metadata = None if operands.mask is None else AttentionMetadata(attn_mask=operands.mask[:, 0, 0])
        return self.default.forward(*(tensor.transpose(1, 2) for tensor in operands[:3]), metadata)


class DqcAttentionBackend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[DqcAttentionImpl]:
        return DqcAttentionImpl


def _default_backend(role: str, head_size: int) -> Any:
    model = get_diffusion_model_metadata(getattr(get_current_diffusion_config_or_none(), "model_class_name", None))
    backend, _ = get_attn_backend_for_role(role, head_size, allow_trtllm_default=model.attention_mask_free)
    return SDPABackend if backend is DqcAttentionBackend else backend


def select_backend(options: Any) -> None:
    """Before the model is built. Roles for which the user named a backend keep it."""
    if options.parallel_config.ring_degree > 1:
        raise DqcError(
            "Ring parallelism runs its own attention kernels, so dqc's would do nothing. "
            "Use --ulysses-degree instead, or remove `attention` and `sparse_attention`."
        )
    register_diffusion_backend(NAME, f"{__name__}.{DqcAttentionBackend.__name__}")
    config = options.diffusion_attention_config
    config.default = config.default or AttentionSpec(backend=NAME.name)


def backends_in(model: nn.Module) -> dict[str, DqcAttentionImpl]:
    """By diffusers' name of the attention layer, of which Omni's own `Attention` is a child."""
    backends = ((name, getattr(layer, "attention", None)) for name, layer in model.named_modules())
    return {name.rpartition(".")[0]: backend for name, backend in backends if isinstance(backend, DqcAttentionImpl)}
