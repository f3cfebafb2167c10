"""What a denoiser's call tells its sparse layers: which tokens are the picture's, and whether the step stays exact.

Only an operator reads it, as it runs. So one compiled block serves every step, share, prompt and length.
"""

from __future__ import annotations

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dqc.backends.attention import TORCH, empty_output
from dqc.backends.attention.sparse import LEAST_TOKENS, sparse_attention
from dqc.errors import warn_once
from dqc.kernels.operator import operator
from dqc.models.pipeline_hooks import watch_pipelines
from dqc.models.request import Rehearsal, step_of
from dqc.models.tokens import Layout


@dataclass
class _Call:
    share: float
    # None: nothing is skipped.
    is_picture: Tensor | None
    most_tokens: int = 0


class _ThisThread(threading.local):
    call: _Call | None = None


_thread = _ThisThread()


@operator(empty_output, torch.Tag.cudagraph_unsafe)
def attention_of_this_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float,
    mode: str, host: str = TORCH,
) -> Tensor:  # fmt: skip
    if (call := _thread.call) is None:
        warn_once("sparse_attention skips nothing outside a call of the denoiser. Call the model, not its `forward`.")
        call = _Call(1.0, None)
    call.most_tokens = max(call.most_tokens, query.shape[2])
    return sparse_attention(query, key, value, mask, is_causal, scale, call.share, call.is_picture, mode, host)


class CallReader:
    """A denoiser's hook. It runs before context parallelism's, and so sees the arguments whole."""

    def __init__(self, model: nn.Module) -> None:
        self.share, self.exact_steps = 1.0, 0
        # None: it is switched off.
        self.layout: Layout | None = None
        model.register_forward_pre_hook(self, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)

    def set(self, layout: Layout | None, share: float = 1.0, exact_steps: int = 0) -> None:
        self.layout, self.share, self.exact_steps = layout, share, exact_steps
        if exact_steps:
            watch_pipelines()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.set(**state)

    @torch.compiler.disable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.layout is None:
            return
        is_exact = self._is_exact_step(model, args, kwargs)
        _thread.call = _Call(self.share, None if is_exact else _picture_tokens(self.layout, model, args, kwargs))

    def _is_exact_step(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self.exact_steps:
            return False
        step = step_of(model, args, kwargs, otherwise="sparse_attention keeps every step exact")
        # A warm-up is short, and must meet the sparse kernel.
        return step is None or (step.index < self.exact_steps and not isinstance(step, Rehearsal))


def _picture_tokens(layout: Layout, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    arguments = inspect.signature(type(model).forward).bind(model, *args, **kwargs)
    arguments.apply_defaults()
    if (is_picture := layout.picture_tokens(model, arguments.arguments)) is None:
        warn_once(
            f"sparse_attention skips nothing in a call of {type(model).__name__} whose tokens dqc cannot tell apart."
        )
    return is_picture


@torch.compiler.disable
def _leave(model: nn.Module, *unused: object) -> None:
    call, _thread.call = _thread.call, None
    if call and 0 < call.most_tokens < LEAST_TOKENS:
        warn_once(f"sparse_attention skips nothing while {type(model).__name__} has under {LEAST_TOKENS:,} tokens.")
