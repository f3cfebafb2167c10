"""The settings that dqc compiles with, kept from other compiles and made safe for a server's threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from dqc.errors import DqcError

if TYPE_CHECKING:
    from dqc.compile.passes import Rewrite

T = TypeVar("T")

# Of graphs for one kind of block. A UNet's resnets share one `forward` but differ in width, so Dynamo's 8 is too few.
RECOMPILE_LIMIT = 256
_TURN = threading.RLock()


class Settings:
    """Any call of a block may compile, so each runs under them. They are prepared once, to keep that cheap."""

    def __init__(self, rewrites: tuple[Rewrite, ...], floats_are_fixed: bool, forbid_recompiles: bool) -> None:
        from torch._inductor import config as inductor_config

        from dqc.compile.passes import GraphPasses

        # Round to BF16 wherever eager mode does. docs/performance.md has the measured drift.
        inductor: dict[str, Any] = {"emulate_precision_casts": True}
        if inductor_config.post_grad_custom_pre_pass is None:
            inductor["post_grad_custom_pre_pass"] = GraphPasses(rewrites)
        self._patches = (
            _patch(
                torch._dynamo.config,
                recompile_limit=RECOMPILE_LIMIT,
                fail_on_recompile_limit_hit=True,  # Or the block would run eagerly from then on, with no error.
                specialize_float=floats_are_fixed,
                suppress_errors=False,
                error_on_recompile=forbid_recompiles,
            ),
            # Otherwise sizes that are equal in the first call, like a square picture's sides, are assumed always to be.
            _patch(torch.fx.experimental._config, use_duck_shape=False),
            _patch(inductor_config, **inductor),
        )

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with _turn():
            reverts = [apply() for apply in self._patches]
            try:
                return function(*args, **kwargs)
            finally:
                for revert in reverts:
                    revert()


def keep_graphs_in_order() -> None:
    """Dynamo moves the graph last used to the front of its list, past any thread that is still searching for it.

    That thread would compile the graph again. The switch is one for the whole process, and cannot be read back.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def _patch(config: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
    """A function that makes the changes and returns their undoing. The public `config.patch` is many times slower."""
    if not hasattr(config, "_make_closure_patcher"):
        raise DqcError(f"torch {torch.__version__} changes its settings in a way that dqc does not know. Update dqc.")
    return config._make_closure_patcher(**changes)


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
