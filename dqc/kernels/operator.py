"""Make a launcher traceable by `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def operator(empty_result: Callable[..., Any], *tags: torch.Tag) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the launcher as `torch.ops.dqc.<its name>`. `empty_result` gives its outputs' shapes and dtypes."""

    def register(launcher: Callable[P, R]) -> Callable[P, R]:
        op = torch.library.custom_op(f"dqc::{launcher.__name__}", launcher, mutates_args=(), tags=tags)
        op.register_fake(empty_result)

        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            # Eager calls skip the dispatcher, which costs more than a small kernel does.
            return op(*args, **kwargs) if torch.compiler.is_compiling() else launcher(*args, **kwargs)

        return call

    return register
