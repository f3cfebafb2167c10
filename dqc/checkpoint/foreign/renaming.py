"""From an original checkpoint's names and fused layers to diffusers' or transformers', by diffusers' converters.

A converter gets tensors on `meta`, and each operation on them is noted. What it returns becomes tensors that read the
right parts of the file when asked. A view needs no note: its storage and offset say what it shows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dqc.checkpoint.configs import with_current_names
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.layout import tied_names
from dqc.checkpoint.lazy_tensors import Computed, Run, reshaped, splice
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor, some_names
from dqc.errors import DqcError, first_line

DENOISER_PREFIX = "model.diffusion_model."
# What wraps a whole model in trainers' and ComfyUI's files.
_WRAPPER = re.compile(r"((model|diffusion_model|module|_orig_mod|net|transformer|unet|control_model)\.)*")
# ComfyUI saves FLUX's RMSNorm scales as weights.
_RESAVED_NORM = re.compile(r"(?<=\.norm\.)(query|key)_norm\.weight$")
Converter = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class MisfitError(DqcError):
    """The tensors are sound, but not this model's."""


def with_model_names(tensors: Tensors, model: Any, prefix: str = "") -> Converted:
    """`model` is on `meta`. `prefix` is that of a bundle's part; any other is recognized."""
    own, prefix = _respelt(tensors), prefix or _wrapper_of(tensors)
    bare = _without(prefix, own)
    for candidate in (own, bare):
        if not (fewest := _missing(named := with_current_names(model, candidate), model)):
            return Converted(named, [])
    problem = f"it lacks {some_names(fewest)}"
    if convert := _converter(model):
        # Some converters need a prefix, and others fail at one.
        for wanted in dict.fromkeys(("", prefix, DENOISER_PREFIX)):
            try:
                named, overlooked = trace(convert, {wanted + name: tensor for name, tensor in bare.items()})
            except Exception as error:  # The converters raise anything at a file for another model.
                if not wanted:
                    problem += f", and diffusers' converter stops at {type(error).__name__}: {first_line(error)}"
                continue
            if not (missing := _missing(named := with_current_names(model, named), model)):
                return Converted(named, [name.removeprefix(wanted) for name in overlooked])
            if len(missing) < len(fewest):
                fewest, problem = missing, f"it lacks {some_names(missing)}"
    raise misfit(tensors, model, problem)


def misfit(tensors: Tensors, model: Any, problem: str) -> MisfitError:
    path = next(iter(tensors.values())).path
    return MisfitError(
        f"dqc cannot read {path} as the {type(model).__name__} that its config describes: {problem}. Download it "
        "again or, for a single file, name the diffusers model that it is a version of with --config (config=)."
    )


def usual_config(tensors: Tensors) -> dict[str, str]:
    """The hub id, and maybe the subfolder, that diffusers takes a single file's configs from."""
    path, own, prefix = next(iter(tensors.values())).path, _respelt(tensors), _wrapper_of(tensors)
    blanks = on_meta(own if prefix == DENOISER_PREFIX else own | _without(prefix, own))
    try:
        return _from_diffusers("single_file_utils", "fetch_diffusers_config")(blanks)
    except (LookupError, RuntimeError, UnboundLocalError) as error:
        raise DqcError(f"diffusers cannot tell which model {path} is. Name it with --config (config=).") from error


def computed_buffers(tensors: Tensors, model: Any) -> Tensors:
    """Makers often leave out buffers that the constructor computes, such as position embeddings."""
    path, state = next(iter(tensors.values())).path, model.state_dict()
    absent = {name: buffer for name, buffer in model.named_buffers() if name in state and name not in tensors}
    return {name: HeldTensor.of(path, buffer) for name, buffer in absent.items()}


def _respelt(tensors: Tensors) -> Tensors:
    return {_RESAVED_NORM.sub(r"\1_norm.scale", name): tensor for name, tensor in tensors.items()}


def _wrapper_of(tensors: Tensors) -> str:
    return min((match.group() for match in map(_WRAPPER.match, tensors) if match), key=len)


def _without(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _missing(tensors: Tensors, model: Any) -> list[str]:
    parameters = dict(model.named_parameters())
    return [names[0] for names in tied_names(model) if names[0] in parameters and tensors.keys().isdisjoint(names)]


def _converter(model: Any) -> Converter | None:
    if type(model).__name__.startswith("CLIPTextModel"):
        return lambda state: _clip(model, state)
    table = _from_diffusers("single_file_model", "SINGLE_FILE_LOADABLE_CLASSES")
    kind = next((table[base.__name__] for base in type(model).__mro__ if base.__name__ in table), None)
    return kind and (lambda state: kind["checkpoint_mapping_fn"](checkpoint=state, config=dict(model.config)))


def _clip(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if "positional_embedding" in state:
        converted = _from_diffusers("single_file_utils", "convert_open_clip_checkpoint")(model, state, prefix="")
    else:  # Stable Diffusion 3 uses its CLIP-L with no projection, and its files hold none.
        converted = {"text_projection.weight": torch.eye(model.config.hidden_size)} | state
    state.clear()  # What is left is no part of the text model.
    return converted


def _from_diffusers(module: str, name: str) -> Any:
    """The converters are not part of diffusers' public interface."""
    try:
        return getattr(import_module(f"diffusers.loaders.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise DqcError(
            f"This diffusers has no {name}, which dqc needs for single files. Upgrade dqc, or downgrade diffusers."
        ) from error


class Converted(NamedTuple):
    tensors: Tensors
    # Those that the converter neither used nor took out of the state dict to discard.
    overlooked: list[str]


def on_meta(tensors: Tensors) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


@torch.inference_mode(False)  # In that mode, nothing counts a tensor's changes.
def trace(convert: Converter, tensors: Tensors) -> Converted:
    state = on_meta(tensors)
    tracer = _Tracer({blank.untyped_storage(): _Origin(tensors[name], {name}) for name, blank in state.items()})
    path = next(iter(tensors.values())).path
    with tracer:
        outputs = convert(state)
    converted = {name: tracer.lazy(t) if t.is_meta else HeldTensor.of(path, t) for name, t in outputs.items()}
    left, used = (tracer.names(list(group.values())) for group in (state, outputs))
    return Converted(converted, sorted(left - used))


class _Origin(NamedTuple):
    """What fills a storage, and the names of the file's tensors that it is made from."""

    values: ReadableTensor
    names: set[str]


class _Tracer(TorchFunctionMode):
    def __init__(self, origins: dict[torch.UntypedStorage, _Origin]) -> None:
        self.origins = origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.split and not isinstance(args[1], int):
            args = (args[0], _in_proportion(args[1], args[0].shape[(kwargs or {}).get("dim", 0)]), *args[2:])
        result = func(*args, **(kwargs := kwargs or {}))
        if isinstance(result, Tensor) and result.is_meta and result.untyped_storage() not in self.origins:
            result = result.contiguous()
            names = self.names([args, list(kwargs.values())])
            self.origins[result.untyped_storage()] = _Origin(self._made_by(func, args, kwargs, result), names)
        return result

    def lazy(self, view: Tensor) -> ReadableTensor:
        if view._version:
            raise ValueError("its converter changes a tensor in place")
        base, start = self.origins[view.untyped_storage()].values, int(view.storage_offset())
        if view.dtype != base.dtype:
            raise ValueError("its converter reinterprets a tensor's bytes")
        if view.is_contiguous():
            return splice([Run(base, start, start + view.numel())], view.shape)
        return _whole(base, view, lambda: base.read(start, base.numel).as_strided(view.shape, view.stride()))

    def names(self, value: Any) -> set[str]:
        if isinstance(value, list | tuple):
            return set().union(*map(self.names, value))
        return self.origins[value.untyped_storage()].names if isinstance(value, Tensor) and value.is_meta else set()

    def _made_by(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> ReadableTensor:
        if func in (Tensor.clone, Tensor.contiguous):
            return self.lazy(args[0])
        if func is torch.cat and (*args[1:], kwargs.get("dim", 0))[0] == 0 and len({t.dtype for t in args[0]}) == 1:
            return splice([Run(part, 0, part.numel) for part in map(self.lazy, args[0])], result.shape)

        def real(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(real, value))
            return self.lazy(value).whole() if isinstance(value, Tensor) and value.is_meta else value

        any_input = next(iter(self.origins.values())).values
        return _whole(any_input, result, lambda: func(*real(args), **{k: real(v) for k, v in kwargs.items()}))


def _whole(neighbour: ReadableTensor, like: Tensor, compute: Callable[[], Tensor]) -> ReadableTensor:
    """For a transpose or a sum, where a piece of the result may need all of the inputs."""
    return reshaped(Computed(neighbour.path, like.dtype, (1, like.numel()), lambda start, stop: compute()), like.shape)


def _in_proportion(sizes: Sequence[int], total: int) -> list[int]:
    """Converters hard-code the published model's width. Others keep its proportions; shapes are checked later."""
    edges = [edge * total // sum(sizes) for edge in accumulate(sizes, initial=0)]
    return [end - first for first, end in pairwise(edges)]
