"""Quantize diffusion models as they load, compile their blocks, and measure what changed.

The names here are the public API, which later releases keep. The modules beneath are private, and may change.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from dqc.errors import DqcError, RunError

if TYPE_CHECKING:
    from dqc.api import compile_blocks, load, plan_of, quantize, save
    from dqc.compile.compiler import CompileStats
    from dqc.integrations.pretrained import DqcConfig, register
    from dqc.layers.step_policy import denoising_step
    from dqc.plan import Plan
    from dqc.planning.recipe import Recipe
    from dqc.serving.replicas import send_weights
    from dqc.serving.updates import RankResult, update_weights
    from dqc.serving.warm_up import warm_up
    from dqc.serving.wire import Peer
    from dqc.tools.compare import compare, compare_folders
    from dqc.tools.report.schema import Report
    from dqc.tools.tune import tune
    from dqc.tools.tune.schema import Tuning

__version__ = "0.1.0"

# Names load on first use, so that `dqc --help` does not wait for torch.
_HOMES = {
    "compile_blocks": "api",
    "load": "api",
    "plan_of": "api",
    "quantize": "api",
    "save": "api",
    "CompileStats": "compile.compiler",
    "send_weights": "serving.replicas",
    "RankResult": "serving.updates",
    "update_weights": "serving.updates",
    "Peer": "serving.wire",
    "DqcConfig": "integrations.pretrained",
    "register": "integrations.pretrained",
    "denoising_step": "models.request",
    "Plan": "plan",
    "Recipe": "planning.recipe",
    "warm_up": "serving.warm_up",
    "compare": "tools.compare",
    "compare_folders": "tools.compare",
    "Report": "tools.report.schema",
    "tune": "tools.tune",
    "Tuning": "tools.tune.schema",
}
__all__ = [
    "CompileStats",
    "DqcConfig",
    "DqcError",
    "Peer",
    "Plan",
    "RankResult",
    "Recipe",
    "Report",
    "RunError",
    "Tuning",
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


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'dqc' has no attribute {name!r}")
    return getattr(import_module(f"dqc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
