"""Run blocks through `torch.compile` under dqc's settings, safely for a server's threads, and keep count."""

from __future__ import annotations

import logging
import threading
import time
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dqc.compile.adapters import NamelessCopy
from dqc.compile.cache import ArtefactCache
from dqc.errors import DqcError, RunError, first_line

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from dqc.compile.passes import Rewrite


T = TypeVar("T")

# Of graphs for one kind of block. A UNet's resnets share one `forward` but differ in width, so Dynamo's 8 is too few.
RECOMPILE_LIMIT = 256
_TURN = threading.RLock()

LONGEST_CAUSE = 600


@dataclass
class CompileStats:
    """Live counts. Compiling happens during the first calls, so read them after a warm-up."""

    blocks: int
    graphs: int = 0
    seconds: float = 0.0
    # Block class -> why it runs eagerly, with `fallback=True`.
    fallbacks: dict[str, str] = field(default_factory=dict)
    # Whether `cache=` held artefacts for this model.
    from_cache: bool = False
    # Set it after the warm-up, and a call that would compile again raises instead of stalling.
    forbid_recompiles: bool = False


class Compiler:
    """The compiled `forward` of each block class. Deep copies of a model share it, since it holds no weights."""

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        options: dict[str, Any],
        fallback: bool,
        cuda_graphs: bool,
        artefacts: ArtefactCache | None,
        rewrites: tuple[Rewrite, ...],
    ) -> None:
        blocks = list(blocks)
        self.stats = CompileStats(len(blocks))
        self.fallback, self.cuda_graphs, self.artefacts = fallback, cuda_graphs, artefacts
        self._settings = cache(partial(Settings, rewrites))
        self._lock = threading.Lock()
        self._started: set[type] = set()
        self._counted = 0, 0.0
        options = {"dynamic": True, **({"mode": "reduce-overhead"} if cuda_graphs else {}), **options}
        try:
            kinds = {type(block) for block in blocks}
            self._forwards = {kind: torch.compile(_private_copy(kind.forward), **options) for kind in kinds}
        except Exception as error:  # torch raises TypeError, RuntimeError and its own kinds at bad options.
            raise DqcError(f"torch.compile refused the options {options}: {first_line(error):.300}") from error
        keep_graphs_in_order()
        self.stats.from_cache = artefacts is not None and artefacts.restore()

    def run(self, block: nn.Module, has_adapters: bool, /, *args: Any, **kwargs: Any) -> Any:
        name = type(block).__name__
        if name not in self.stats.fallbacks:
            try:
                return self._run_compiled(block, has_adapters, *args, **kwargs)
            except torch._dynamo.exc.RecompileError as error:
                raise RunError(
                    f"{name} would have to compile again for this call, which is forbidden. Add this kind of "
                    f"request to the warm-up. torch says: {' '.join(str(error).split()):.500}"
                ) from error
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                if not self.fallback:
                    raise RunError(f"Compiling {name} failed: {cause_of(error)}. {cure_for(error)}") from error
                result = type(block).forward(block, *args, **kwargs)  # If this raises too, the input was at fault.
                self.stats.fallbacks[name] = cause_of(error)
                logger.warning("Compiling %s failed, so it runs eagerly: %s", name, cause_of(error))
                return result
        return type(block).forward(block, *args, **kwargs)

    def _run_compiled(self, block: nn.Module, has_adapters: bool, /, *args: Any, **kwargs: Any) -> Any:
        counters = torch._dynamo.utils.counters["stats"]
        before, start = counters["unique_graphs"], time.perf_counter()
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # Threads that arrive together would each compile the same graph.
        alone = nullcontext() if type(block) in self._started else self._lock
        # A LoRA's scale is a float that changes. Other floats never do, and tracing them as inputs is slow.
        settings = self._settings(floats_are_fixed=not has_adapters, forbid_recompiles=self.stats.forbid_recompiles)
        with alone, NamelessCopy(block) if has_adapters else nullcontext(block) as traced:
            result = settings.run(self._forwards[type(block)], traced, *args, **kwargs)
            self._started.add(type(block))
        if counters["unique_graphs"] != before:
            self._count(before, start)
        # The next block's replay overwrites a CUDA graph's outputs.
        return tree_map_only(Tensor, Tensor.clone, result) if self.cuda_graphs else result

    def _count(self, before: int, start: float) -> None:
        """Threads that waited for one compile all see it, so each graph and second is counted once."""
        with self._lock:
            counted_graphs, counted_until = self._counted
            self._counted = now = torch._dynamo.utils.counters["stats"]["unique_graphs"], time.perf_counter()
            self.stats.graphs += max(now[0] - max(before, counted_graphs), 0)
            self.stats.seconds += now[1] - max(start, counted_until)
            if self.artefacts:
                self.artefacts.save()

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiler:
        return self


def _private_copy(function: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs on the code object; a copy keeps this model's apart from every other's."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Settings:
    """torch's settings for dqc's compiles alone. Any call may compile, so each runs under them, prepared once."""

    def __init__(self, rewrites: tuple[Rewrite, ...], floats_are_fixed: bool, forbid_recompiles: bool) -> None:
        from torch._inductor import config as inductor_config

        from dqc.compile.passes import GraphPasses

        # Round to BF16 wherever eager mode does. benchmarks/drift.py measures what it gains.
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


def cause_of(error: Exception) -> str:
    """One line. Dynamo wraps a compiler's error in its own, whose first line names only the backend."""
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return f"it has reached the limit of {RECOMPILE_LIMIT} graphs, since something changes between calls"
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
