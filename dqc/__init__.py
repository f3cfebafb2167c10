"""Quantize diffusion models as they load, compile their blocks, and measure what changed."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dqc.errors import DqcError

if TYPE_CHECKING:
    from dqc.api import compile_blocks, load, plan_of, quantize, save
    from dqc.fleet.replicas import send_weights
    from dqc.fleet.updates import update_weights
    from dqc.fleet.wire import Peer
    from dqc.integrations.pretrained import DqcConfig, register
    from dqc.layers.steps import denoising_step
    from dqc.recipe import Recipe
    from dqc.serving import warm_up
    from dqc.tools.compare import compare, compare_folders
    from dqc.tools.tune import tune

__version__ = "0.1.0"
__all__ = [
    "DqcConfig",
    "DqcError",
    "Peer",
    "Recipe",
    "compare",
    "compare_folders",
    "compile_blocks",
    "denoising_step",
    "load",
    "plan_of",
    "quantize",
    "register",
    "save",
    "send_weights",
    "tune",
    "update_weights",
    "warm_up",
]

# Names load on first use, so that `dqc --help` does not wait for torch.
_HOMES = {
    "DqcConfig": "dqc.integrations.pretrained",
    "register": "dqc.integrations.pretrained",
    "denoising_step": "dqc.layers.steps",
    "tune": "dqc.tools.tune",
    "Peer": "dqc.fleet.wire",
    "send_weights": "dqc.fleet.replicas",
    "update_weights": "dqc.fleet.updates",
    "warm_up": "dqc.serving",
    "Recipe": "dqc.recipe",
    "compare": "dqc.tools.compare",
    "compare_folders": "dqc.tools.compare",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dqc' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "dqc.api")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
