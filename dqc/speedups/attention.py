"""`attention`: run Q·K and P·V on 8-bit tensor cores, wherever a module calls torch's attention."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dqc.backends.attention import kernel_label
from dqc.errors import DqcError, suggest
from dqc.models.patterns import Patterns
from dqc.models.roles import Role
from dqc.models.structure import attention_layers
from dqc.plan import LayerPlan
from dqc.speedups.base import Speedup
from dqc.speedups.takeover import attention_dtype, require_unwrapped, set_attention, taken_attentions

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
        require_unwrapped(layers, chosen)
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
        for name, layer in (layers | taken_attentions(model)).items():
            set_attention(layer, mode=modes.get(name, "none"))

    def state_of(self, model: nn.Module) -> dict[str, str] | None:
        modes = {name: layer.attention_mode for name, layer in taken_attentions(model).items()}
        return {name: mode for name, mode in modes.items() if mode != "none"} or None

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return MODES

    def layers(self, model: nn.Module) -> Collection[str]:
        return attention_layers(model)

    def rows(self, component: str, model: nn.Module, device: torch.device) -> Iterator[LayerPlan]:
        """These layers hold no weights of their own."""
        dtype, modes = attention_dtype(model), self.state_of(model) or {}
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
