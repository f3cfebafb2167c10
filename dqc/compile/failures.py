"""Say why a block did not compile, and what to do about it."""

from __future__ import annotations

import torch

from dqc.compile import settings

LONGEST_CAUSE = 600


def cause_of(error: Exception) -> str:
    """One line. Dynamo wraps a compiler's error in its own, whose first line names only the backend."""
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return f"it has reached the limit of {settings.RECOMPILE_LIMIT} graphs, since something changes between calls"
    inner = _innermost(error)
    text = " ".join(str(inner).split())
    if len(text) > LONGEST_CAUSE:  # Triton and C++ compilers quote the source first, and give their verdict last.
        text = f"{text[: LONGEST_CAUSE // 2]} … {text[-LONGEST_CAUSE // 2 :]}"
    return f"{type(inner).__name__}: {text}".rstrip(":. ")


def cure_for(error: Exception) -> str:
    from torch._inductor.exc import InvalidCxxCompiler

    fallback = "To run such blocks eagerly instead, pass fallback=True (--compile-fallback)."
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return f"Set TORCH_LOGS=recompiles to see what. {fallback}"
    if isinstance(_innermost(error), InvalidCxxCompiler):
        return f"On a CPU, Inductor needs a C++ compiler. {fallback}"
    return fallback


def _innermost(error: Exception) -> Exception:
    while isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        error = error.inner_exception
    return error
