"""Other tools, applied to the very layers that dqc's plan quantizes, and weight-only where it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from dqc.models.roles import Role
from dqc.plan import Plan


def _torchao(model: nn.Module, plan: Plan, method: str) -> nn.Module:
    from torchao import quantization as ao

    both, weights = {
        "int8": (ao.Int8DynamicActivationInt8WeightConfig, ao.Int8WeightOnlyConfig),
        "fp8": (
            lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
            ao.Float8WeightOnlyConfig,
        ),
    }[method]
    with_activations = _names(plan, activations=True)
    # Beside such layers, dqc has weight-only modulation. torchao would only be slower for it, so it keeps BF16 there.
    left_alone = {row.name for row in plan if row.role is Role.MODULATION and with_activations}
    for config, names in ((both(), with_activations), (weights(), _names(plan, activations=False) - left_alone)):
        if hasattr(config, "set_inductor_config"):
            config.set_inductor_config = False  # Those settings are global, and would reach every contender.
        ao.quantize_(model, config, lambda module, name, names=names: name in names and type(module) is nn.Linear)
    return model


def sdnq(model: nn.Module, plan: Plan, method: str, **options: Any) -> nn.Module:
    from sdnq import sdnq_post_load_quant

    return sdnq_post_load_quant(
        model,
        weights_dtype={"fp8": "float8_e4m3fn"}.get(method, method),
        quant_conv=True,
        add_skip_keys=False,
        modules_to_not_convert=[f"{row.name}.weight" for row in plan if not row.spec],
        modules_to_not_use_matmul=[f"{name}.weight" for name in _names(plan, activations=False)],
        **{"use_quantized_matmul": bool(_names(plan, activations=True)), **options},
    )


def _names(plan: Plan, activations: bool) -> set[str]:
    return {row.name for row in plan if row.spec and (row.spec.activations is not None) == activations}


@dataclass(frozen=True)
class Peer:
    package: str
    quantize: Callable[..., nn.Module]
    methods: tuple[str, ...] = ("int8", "fp8")


def installed_peers() -> list[Peer]:
    return [peer for peer in (Peer("torchao", _torchao), Peer("sdnq", sdnq)) if find_spec(peer.package)]
