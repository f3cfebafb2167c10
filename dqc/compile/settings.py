"""The settings that dqc compiles with, kept from other compiles and made safe for a server's threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context
from functools import cache
from typing import Any

import torch

# A UNet's resnets share one `forward` but differ in width. Past its usual limit of 8, Dynamo runs eagerly.
RECOMPILE_LIMIT = 256
_TURN = threading.RLock()


@contextmanager
def applied(floats_are_fixed: bool, forbid_recompiles: bool) -> Iterator[None]:
    from torch._inductor import config as inductor_config

    from dqc.compile.cse import CommonSubexpressionElimination

    dynamo = {
        "recompile_limit": RECOMPILE_LIMIT,
        "specialize_float": floats_are_fixed,
        "suppress_errors": False,
        "error_on_recompile": forbid_recompiles,
    }
    # Otherwise sizes that are equal in the first call, like a square picture's sides, are assumed always to be.
    shapes: Any = torch.fx.experimental._config
    with _turn(), torch._dynamo.config.patch(dynamo), shapes.patch(use_duck_shape=False):
        # Round to BF16 wherever eager mode does. docs/performance.md has the measured drift.
        inductor: dict[str, Any] = {"emulate_precision_casts": True}
        if inductor_config.post_grad_custom_pre_pass is None:
            inductor["post_grad_custom_pre_pass"] = CommonSubexpressionElimination()
        with inductor_config.patch(inductor):
            yield


def keep_graphs_in_order() -> None:
    """Dynamo moves the graph last used to the front of its list, past any thread that is still searching for it.

    That thread would compile the graph again. The switch is one for the whole process, and cannot be read back.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


@cache
def _turn() -> AbstractContextManager[object]:
    """Where threads share torch's settings, as on 2.11, calls that overlap would restore each other's for good."""
    config = torch._dynamo.config
    new_thread = Context()  # Later releases keep each setting in a context variable.
    with _TURN:
        before = new_thread.run(getattr, config, "verbose")
        with config.patch(verbose=not before):
            is_shared = new_thread.run(getattr, config, "verbose") != before
    return _TURN if is_shared else nullcontext()
