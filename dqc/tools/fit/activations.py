"""How much memory each component needs beside its weights, found by running a pipeline that has none.

Whatever depends on a weight is a `meta` tensor: a shape that takes no memory and no arithmetic. The rest (tokens,
masks, timesteps) is computed for real, because pipelines branch on it. Both kinds claim to be on the CPU.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.generation.sampling import Sampling
from dqc.loading.to_memory import build_pipeline
from dqc.models.components import Kind, is_denoiser, kind_of
from dqc.models.pipeline_info import hide_progress_bars

_CLAIMS = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}
# These need a tensor's values, for which zeros stand in.
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "equal", "allclose", "nonzero"}
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d, F.conv_transpose3d)


def trace_activations(source: Source, models: Mapping[str, nn.Module], sampling: Sampling) -> dict[str, Activations]:
    """`models` are all of the pipeline's, unquantized and on `meta`."""
    pipe = build_pipeline(source, models)
    hide_progress_bars(pipe)
    calls: Counter[str] = Counter()
    for name, model in models.items():
        model.register_forward_pre_hook(functools.partial(_count_call, calls, name))
        if is_denoiser(name, model):
            model.forward = _once_for_each_shape(model.forward)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), WeightlessRun(models) as run:
        try:
            pipe(**sampling.call_arguments(sampling.samples[0]), output_type="pt")
        except (ValueError, TypeError) as error:
            if any(traced.peaks for traced in run.activations.values()):
                raise
            raise DqcError(f"{type(pipe).__name__} refused its arguments: {first_line(error)}") from error
    steps = _steps(pipe, sampling)
    for name, model in models.items():
        if is_denoiser(name, model) or (kind_of(name, model) is Kind.OTHER and calls[name] >= steps):
            run.activations[name].calls_per_step = calls[name] / steps
    return run.activations


def _count_call(calls: Counter[str], component: str, *unused: object) -> None:
    calls[component] += 1


def _steps(pipe: Any, sampling: Sampling) -> int:
    """Those that ran: a pipeline that starts from a picture skips the first."""
    return getattr(pipe, "num_timesteps", None) or sampling.pipeline.step_count(sampling.arguments) or 1


def _once_for_each_shape(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A later denoising step would only repeat the first one's shapes."""
    results: dict[Any, Any] = {}

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if shapes not in results:
            results[shapes] = forward(*args, **kwargs)
        return results[shapes]

    return call


class Product(NamedTuple):
    """One call of a linear layer or a convolution."""

    # With its output.
    alive_bytes: int
    inputs: int
    outputs: int


@dataclass
class Activations:
    """Of one component."""

    # Layer -> the most that was alive from its call until the next layer's, in the order of their first calls.
    peaks: dict[str, int] = field(default_factory=dict)
    products: dict[str, Product] = field(default_factory=dict)
    calls_per_step: float = 0


class WeightlessRun(TorchFunctionMode):
    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.activations = {name: Activations() for name in models}
        self._owners = {
            id(parameter): (self.activations[component], layer_of(name))
            for component, model in models.items()
            for name, parameter in model.named_parameters()
        }
        tensors = (tensor for model in models.values() for tensor in (*model.parameters(), *model.buffers()))
        self._known = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
        self._alive: dict[int, int] = {}
        self._bytes = 0
        self._running = Activations(), ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            return _CLAIMS[attribute] if attribute in _CLAIMS else func(*args)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_shape_only = name != "__set__" and any(operand.is_meta for operand in operands)
        result = _shape_of(func, name, args, kwargs) if is_shape_only else func(*args, **kwargs)
        if made := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            self._running = next((self._owners[id(t)] for t in operands if id(t) in self._owners), self._running)
            for tensor in made:
                self._count(tensor.untyped_storage())
            # Convolution libraries work on a copy of the input in a layout of their own.
            workspace = operands[0].nbytes if func in _CONVOLUTIONS else 0
            traced, layer = self._running
            traced.peaks[layer] = max(traced.peaks.get(layer, 0), self._bytes + workspace)
            if func is F.linear or func in _CONVOLUTIONS:
                product = Product(self._bytes, operands[0].numel(), made[0].numel())
                traced.products[layer] = max(product, traced.products.get(layer, product))
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._known and key not in self._alive:
            self._alive[key] = storage.nbytes()
            self._bytes += storage.nbytes()
            weakref.finalize(storage, self._release, key)

    def _release(self, key: int) -> None:
        self._bytes -= self._alive.pop(key)


def layer_of(parameter_name: str) -> str:
    """As a plan names layers and tensors."""
    return parameter_name.removesuffix(".weight").removesuffix(".bias")


def _shape_of(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _READS:
        args, kwargs = tree_map_only(Tensor, _zeros, (args, kwargs))
    elif name in ("to", "cpu", "type_as"):
        return args[0].to(_dtype_asked(args[1:], kwargs) or args[0].dtype)
    elif func is F.scaled_dot_product_attention:
        # A GPU's kernels never hold the scores, whereas torch's `meta` version would.
        given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        return given["query"].new_empty(*given["query"].shape[:-1], given["value"].shape[-1], device="meta")
    elif name in ("__setitem__", "copy_"):
        return args[0] if name == "copy_" else None
    elif name != "__getitem__" or not args[0].is_meta:  # The size of what a mask selects depends on its values.
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    return func(*args, **kwargs)


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


def _dtype_asked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    given = (value.dtype if isinstance(value, Tensor) else value for value in (*args, *kwargs.values()))
    return next((value for value in given if isinstance(value, torch.dtype)), None)
