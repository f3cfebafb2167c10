"""Take over a module's calls of torch's `scaled_dot_product_attention`, to quantize them or to make them sparse.

Models reach that function by many routes: diffusers' dispatcher, their own processors, transformers' interface. So
the module keeps its code, and runs under a torch function mode that takes the call. `torch.compile` traces through it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dqc.backends.attention import quantized_attention
from dqc.errors import DqcError, warn_once
from dqc.speedups.sparse_calls import attention_of_this_call


class TakenAttention(nn.Module):
    """A module becomes one by `set_attention`. It keeps its class's name, and stays an instance of that class."""

    attention_mode: str
    is_attention_sparse: bool
    _original_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original_class,), self.__getstate__()

    def extra_repr(self) -> str:
        return f"attention={self.attention_mode}, sparse={self.is_attention_sparse}"


def set_attention(module: Any, mode: str | None = None, is_sparse: bool | None = None) -> None:
    """What is left out stays as it is. With the mode `none` and no sparsity, the module is its old self again."""
    old_mode, was_sparse = "none", False
    if isinstance(module, TakenAttention):
        old_mode, was_sparse = module.attention_mode, module.is_attention_sparse
        del module.attention_mode, module.is_attention_sparse
        module.__class__ = module._original_class  # type: ignore[assignment]
    mode, is_sparse = mode or old_mode, was_sparse if is_sparse is None else is_sparse
    if mode != "none" or is_sparse:
        module.__class__ = _taken_class(type(module))  # type: ignore[arg-type]
        module.attention_mode, module.is_attention_sparse = mode, is_sparse


def require_unwrapped(layers: Mapping[str, nn.Module], chosen: Iterable[str]) -> None:
    if wrapped := [name for name in chosen if "forward" in vars(layers[name])]:
        raise DqcError(
            f"The forward of {wrapped[0]} is compiled or wrapped by a hook, so its attention cannot be replaced. "
            "Quantize first, and compile, offload or enable parallelism afterwards."
        )


def attention_dtype(model: nn.Module) -> torch.dtype:
    """The one that its attention is likely to run in."""
    dtypes = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.bfloat16)


def taken_attentions(model: nn.Module) -> dict[str, TakenAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, TakenAttention)}


@functools.cache
def _taken_class(original: Any) -> Any:
    exact_forward = original.forward  # Dynamo cannot look it up on a class that diffusers marks `allow_in_graph`.

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mode = _TakeAttention(self.attention_mode, self.is_attention_sparse)
        with mode:
            output = exact_forward(self, *args, **kwargs)
        if not mode.has_taken:
            _warn_of_no_effect(original.__name__)
        return output

    forward.__signature__ = inspect.signature(exact_forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "_original_class": original, "__module__": original.__module__}
    return type(original.__name__, (TakenAttention, original), members)


def _blank(original: type[nn.Module]) -> nn.Module:
    return object.__new__(_taken_class(original))  # type: ignore[arg-type]


class _TakeAttention(TorchFunctionMode):
    def __init__(self, mode: str, is_sparse: bool) -> None:
        self.mode, self.is_sparse, self.has_taken = mode, is_sparse, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            output = _attend(self.mode, self.is_sparse, *args, **kwargs)
            if output is not None:
                self.has_taken = True
                return output
        if func is Tensor.unflatten and not kwargs:  # Under a mode, torch 2.11 cannot trace the method's super().
            return torch.unflatten(*args)
        return func(*args, **kwargs)


def _attend(
    mode: str,
    is_sparse: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None leaves the call to torch: it has dropout, is empty, or is one that torch refuses."""
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        attn_mask = attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if dropout_p or query.is_meta or not query.dtype == key.dtype == value.dtype:
        return None
    if query.numel() == 0 or value.numel() == 0 or key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        return None
    if attn_mask is not None and attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        return None
    batch = query.shape[:-3]
    q, k, v = _in_four_axes(query, batch), _in_four_axes(key, batch), _in_four_axes(value, batch)
    if k.shape[1] != v.shape[1] or (q.shape[1] % k.shape[1] if enable_gqa else k.shape[1] not in (1, q.shape[1])):
        return None
    mask = None if attn_mask is None else _in_four_axes(attn_mask, batch)
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    attend = attention_of_this_call if is_sparse else quantized_attention
    output = attend(q, k, v, mask, bool(is_causal), factor, mode)
    output = output.transpose(1, 2).reshape(*query.shape[:-1], value.shape[-1])
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        # Rounding and choosing have no gradient, so pass on that of exact attention.
        exact = F.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return output + (exact - exact.detach())
    return output


def _in_four_axes(tensor: Tensor, batch: torch.Size) -> Tensor:
    last = (1, 1, *tensor.shape)[-3:]
    return tensor.detach().expand(*batch, *last).reshape(-1, *last)


@torch.compiler.assume_constant_result
def _warn_of_no_effect(name: str) -> None:
    warn_once(
        f"{name} stays exact, because it makes no call of torch's scaled_dot_product_attention without dropout. "
        "Choose diffusers' attention backend 'native', or transformers' 'sdpa', or ignore it in the recipe."
    )
