"""`attention`: run Q·K and P·V on 8-bit tensor cores, in any module that calls torch's `scaled_dot_product_attention`.

Models reach that function by many routes: diffusers' dispatcher, their own processors, transformers' interface. So
the module keeps its code, and runs under a torch function mode that takes the call. `torch.compile` traces through it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dqc.backends.attention import kernel_label, quantized_attention
from dqc.errors import DqcError, suggest, warn_once
from dqc.models.patterns import Patterns
from dqc.models.roles import Role
from dqc.models.structure import attention_layers
from dqc.plan import LayerPlan
from dqc.speedups.base import Speedup

# Both have INT8 Q·K. P·V is in 16 bits for int8, and in FP8 for fp8.
MODES = ("int8", "fp8")


class QuantizedAttention(Speedup):
    """The setting is a mode, and the state gives each quantized layer's."""

    key, off = "attention", "none"

    def parse(self, given: Any) -> str | None:
        word, choices = str(given).strip().lower(), ("none", *MODES)
        if word not in choices:
            raise DqcError(
                f"Unknown attention {given!r:.80}.{suggest(word, choices)} Choose from: {', '.join(choices)}."
            )
        return word if word in MODES else None

    def state_for(self, setting: str, component: str, model: nn.Module, ignore: Patterns) -> dict[str, str]:
        label, layers = component or "The model", attention_layers(model)
        if not (chosen := [name for name in layers if not ignore.matching(component, name)]):
            why = f"`ignore` covers all {len(layers)} of its attention layers" if layers else "its blocks have none"
            raise DqcError(f"{label} gets no quantized attention: {why}. Remove `attention`, or narrow `ignore`.")
        if wrapped := [name for name in chosen if "forward" in vars(layers[name])]:
            raise DqcError(
                f"The forward of {wrapped[0]} is compiled or wrapped by a hook, so its attention cannot be replaced. "
                "Quantize first, and compile, offload or enable parallelism afterwards."
            )
        return dict.fromkeys(chosen, setting)

    def parse_state(self, stored: Any) -> dict[str, str]:
        if not isinstance(stored, dict) or not all(mode in MODES for mode in stored.values()):
            raise DqcError(f"The checkpoint's attention is {stored!r:.80}, which this dqc does not know. Upgrade dqc.")
        return stored

    def apply(self, model: nn.Module, state: dict[str, str] | None) -> None:
        modes, layers = state or {}, attention_layers(model)
        if unknown := modes.keys() - layers.keys():
            raise DqcError(
                f"The checkpoint quantizes the attention {min(unknown)}, but {type(model).__name__} has no such layer. "
                "Restore its config.json, or quantize the model again with this diffusers."
            )
        for name, layer in (layers | quantized_attentions(model)).items():
            set_attention(layer, modes.get(name, "none"))

    def state_of(self, model: nn.Module) -> dict[str, str] | None:
        return {name: layer.attention_mode for name, layer in quantized_attentions(model).items()} or None

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return MODES

    def layers(self, model: nn.Module) -> Collection[str]:
        return attention_layers(model)

    def rows(self, component: str, model: nn.Module, device: torch.device) -> Iterator[LayerPlan]:
        """These layers hold no weights of their own."""
        dtypes = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
        dtype, modes = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.bfloat16), self.state_of(model) or {}
        for name in attention_layers(model):
            if mode := modes.get(name):
                kernel, why = kernel_label(mode, dtype, device), "the recipe sets attention"
                yield LayerPlan(
                    component, name, (), None, kernel, 0, 0, why, Role.ATTENTION, device.type == "cpu", mode
                )
            else:
                yield LayerPlan(component, name, (), None, "exact attention", 0, 0, "ignored", Role.ATTENTION)

    def note(self, component: str, state: Any, device: torch.device) -> str | None:
        if device.type != "cpu":
            return None
        return "A CPU emulates quantized attention. That predicts a GPU's picture, but is slower than exact attention."

    def label(self, setting: str) -> str:
        return f"{setting} attention"


class QuantAttention(nn.Module):
    """A module becomes one by `set_attention`. It keeps its class's name, and stays an instance of that class."""

    attention_mode: str
    _original_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original_class,), self.__getstate__()

    def extra_repr(self) -> str:
        return f"attention={self.attention_mode}"


def set_attention(module: nn.Module, mode: str) -> None:
    """The mode `none` makes the module exact again."""
    if isinstance(module, QuantAttention):
        del module.attention_mode
        module.__class__ = module._original_class  # type: ignore[assignment]
    if mode != "none":
        module.__class__ = _quantized_class(type(module))  # type: ignore[arg-type]
        module.attention_mode = mode  # type: ignore[assignment]


def quantized_attentions(model: nn.Module) -> dict[str, QuantAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantAttention)}


@functools.cache
def _quantized_class(original: Any) -> Any:
    exact_forward = original.forward  # Dynamo cannot look it up on a class that diffusers marks `allow_in_graph`.

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mode = _TakeAttention(self.attention_mode)
        with mode:
            output = exact_forward(self, *args, **kwargs)
        if not mode.has_quantized:
            _warn_of_no_effect(original.__name__)
        return output

    forward.__signature__ = inspect.signature(exact_forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "_original_class": original, "__module__": original.__module__}
    return type(original.__name__, (QuantAttention, original), members)


def _blank(original: type[nn.Module]) -> nn.Module:
    return object.__new__(_quantized_class(original))  # type: ignore[arg-type]


class _TakeAttention(TorchFunctionMode):
    def __init__(self, mode: str) -> None:
        self.mode, self.has_quantized = mode, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and (output := _attend(self.mode, *args, **kwargs)) is not None:
            self.has_quantized = True
            return output
        if func is Tensor.unflatten and not kwargs:  # Under a mode, torch 2.11 cannot trace the method's super().
            return torch.unflatten(*args)
        return func(*args, **kwargs)


def _attend(
    mode: str,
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
    output = quantized_attention(q, k, v, mask, bool(is_causal), factor, mode)
    output = output.transpose(1, 2).reshape(*query.shape[:-1], value.shape[-1])
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        # Rounding has a zero gradient, so pass on that of exact attention.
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
