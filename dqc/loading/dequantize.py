"""Turn a quantized model back into a plain one, whose weights are those that the codes stand for."""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dqc.checkpoint.provenance import record_of, set_record
from dqc.errors import DqcError
from dqc.layers import QuantConv, QuantExperts, quant_layers
from dqc.layers.experts import QuantSwiGLUExperts
from dqc.layers.folded import CURE, folded_layers
from dqc.layers.step_policy import stop_following_steps
from dqc.models.components import ALONE
from dqc.models.mixins import original_class
from dqc.models.request import changing_weights
from dqc.planning import convert
from dqc.speedups import apply_states, states_of


@torch.inference_mode(False)
def dequantize_in_place(model: nn.Module) -> None:
    """The speed-ups go too. A layer at a time, so that the peak is the plain model's size."""
    convert.require_not_offloaded(ALONE, model, "Load it onto one device, without offloading, to dequantize it.")
    if folded_layers(model):
        raise DqcError(f"The model's modulation is folded, so its weights cannot be made whole again. {CURE}")
    with changing_weights():
        for name in list(quant_layers(model)):
            _restore(model, name)
        for module in model.modules():
            if isinstance(module, QuantSwiGLUExperts):
                module.__class__ = pkgutil.resolve_name(convert.NUCLEUS_EXPERTS)
        apply_states(model, dict.fromkeys(states_of(model)))
        stop_following_steps(model)
        for stand_in in ("to_json_string", "save_pretrained"):
            vars(model).pop(stand_in, None)
        if record := record_of(model):
            set_record(model, replace(record, recipe=None))


def _restore(model: nn.Module, name: str) -> None:
    """A layer keeps its identity, and so its bias, its hooks and any adapter around it."""
    layer: Any = model.get_submodule(name)
    weight = nn.Parameter(layer.dequantize().contiguous(), requires_grad=True)
    if isinstance(layer, QuantExperts):
        parent, _, attribute = name.rpartition(".")
        delattr(owner := model.get_submodule(parent), attribute)
        owner.register_parameter(attribute, weight)
        return
    plain = nn.Linear(1, 1, device="meta")
    # A layer that is quantized again would inherit these, such as the choice of backend.
    added = QuantConv.ATTRIBUTES if isinstance(layer, QuantConv) else vars(layer).keys() - vars(plain).keys()
    layer.__class__ = original_class(type(layer))
    layer._parameters = {"weight": weight, "bias": layer.bias}
    for attribute in added:
        vars(layer).pop(attribute, None)
