"""The speed-ups. Recipes, plans, checkpoints, `tune` and the hosts know them only through this list."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from dqc.speedups.attention import QuantizedAttention
from dqc.speedups.base import Speedup
from dqc.speedups.fused_convolutions import FusedConvolutions
from dqc.speedups.sparse_attention import SparseAttention
from dqc.speedups.step_cache import StepCache

SPEEDUPS: dict[str, Speedup] = {
    speedup.key: speedup
    for speedup in (
        QuantizedAttention(),
        SparseAttention(),
        StepCache(),
        FusedConvolutions(),
    )
}
# Key -> state, of the speed-ups that one model has.
States = dict[str, Any]
# A line of a recipe that gains on any denoiser and any hardware, for a host to suggest.
EXAMPLE = f"{StepCache.key}: 0.5"


def skipping_steps(keys: Iterable[str]) -> list[str]:
    """Those of a recipe's keys that name a speed-up that skips steps."""
    return [key for key in keys if key in SPEEDUPS and SPEEDUPS[key].skips_steps]


def states_of(model: nn.Module) -> States:
    return {key: state for key, speedup in SPEEDUPS.items() if (state := speedup.state_of(model))}


def parse_states(stored: Any) -> States:
    """From a model's quantization_config, if it is dqc's."""
    if not isinstance(stored, Mapping) or stored.get("quant_method") != "dqc":
        return {}
    states = {key: SPEEDUPS[key].parse_state(stored[key]) for key in SPEEDUPS if key in stored}
    return {key: state for key, state in states.items() if state}


def apply_states(model: nn.Module, states: States) -> None:
    for key, state in states.items():
        SPEEDUPS[key].apply(model, state)
