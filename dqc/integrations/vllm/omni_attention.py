"""dqc's quantized attention as a backend of vLLM-Omni.

A plugin cannot add a name to Omni's registry, but can replace what one stands for. dqc takes TORCH_SDPA, which every
platform accepts, and which a layer still runs exactly unless it is given a mode.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum, register_diffusion_backend
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl
from vllm_omni.diffusion.data import AttentionSpec

from dqc.backends.attention import quantized_attention
from dqc.errors import DqcError
from dqc.planning import structure

NAME = DiffusionAttentionBackendEnum.TORCH_SDPA


class DqcAttentionImpl(SDPAImpl):
    mode = "none"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """Each is [batch, tokens, heads, width]."""
        if self.mode == "none":
            return self.forward_cuda(query, key, value, attn_metadata)
        mask = attn_metadata and attn_metadata.attn_mask
        if mask is not None:
            is_of_keys = mask.shape == (len(key), key.shape[1])
            mask = mask.bool()[:, None, None] if is_of_keys else mask.view((1, 1, *mask.shape)[-4:])
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return quantized_attention(query, key, value, mask, self.causal, self.softmax_scale, self.mode)


class DqcAttentionBackend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[DqcAttentionImpl]:
        return DqcAttentionImpl


def select_backend(options: Any) -> None:
    """Before the model is built. Roles for which the user named a backend keep it."""
    register_diffusion_backend(NAME, f"{__name__}.{DqcAttentionBackend.__name__}")
    config = options.diffusion_attention_config
    config.default = config.default or AttentionSpec(backend=NAME.name)


def set_modes(pipeline: nn.Module, mode_of: Callable[[str], str]) -> None:
    """`mode_of` takes the name of a denoiser's attention layer, of which Omni's own `Attention` is a child."""
    is_used = False
    for component, model in pipeline.named_children():
        for name, layer in model.named_modules() if structure.is_denoiser(component) else ():
            if isinstance(backend := getattr(layer, "attention", None), DqcAttentionImpl):
                backend.mode = mode_of(name.rpartition(".")[0])
                is_used |= backend.mode != "none"
    if not is_used:
        raise DqcError(
            "dqc's `attention` reaches no layer, because another attention backend was chosen, or `ignore` covers "
            "them all. Leave --diffusion-attention-backend out, or remove `attention`."
        )
