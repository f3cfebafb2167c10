"""From an original checkpoint's names and fused layers to diffusers' or transformers'.

The family's table comes first. diffusers' converters read the other families, and older spellings.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import torch

from dqc.checkpoint.configs import with_current_names
from dqc.checkpoint.foreign.lookalikes import MisfitError, kind_of_model
from dqc.checkpoint.foreign.tracing import Converted, Converter, in_proportion, on_meta, trace
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.layout import tied_names
from dqc.checkpoint.lazy_tensors import Run, reshaped, splice
from dqc.checkpoint.maker_names import MakerTensors, Rows, family_of, matches, spellings
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor, some_names
from dqc.errors import DqcError, first_line

DENOISER_PREFIX = "model.diffusion_model."
# What wraps a whole model in trainers' and ComfyUI's files.
_WRAPPER = re.compile(r"((model|diffusion_model|module|_orig_mod|net|transformer|unet|control_model)\.)*")
# ComfyUI saves FLUX's RMSNorm scales as weights.
_RESAVED_NORM = re.compile(r"(?<=\.norm\.)(query|key)_norm\.weight$")


def with_model_names(tensors: Tensors, model: Any, prefix: str = "") -> Converted:
    """`model` is on `meta`. `prefix` is that of a bundle's part; any other is recognized."""
    own, prefix = _respelt(tensors), prefix or _wrapper_of(tensors)
    bare = _without(prefix, own)
    for candidate in (own, bare):
        if not (fewest := _missing(named := with_current_names(model, candidate), model)):
            return Converted(named, [])
    complete = None
    for table in spellings(model):
        by_table = _by_table(bare, table, model)
        if missing := _missing(by_table.tensors, model):
            fewest = min(fewest, missing, key=len)
        elif not by_table.overlooked:
            return by_table
        else:  # The converter may know that the spare tensors can go.
            complete = by_table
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
    if complete is None:
        raise misfit(tensors, model, problem)
    return complete


def _by_table(tensors: Tensors, table: MakerTensors, model: Any) -> Converted:
    family, state = family_of(type(model)), model.state_dict()
    assert family is not None
    named: Tensors = {}
    for makers_name in filter(tensors.__contains__, table):
        stored, parts = tensors[makers_name], table[makers_name]
        if len(parts) > 1:
            named |= _split(stored, parts)
        elif matches(family.flattened, makers_name) and stored.numel == state[parts[0].name].numel():
            named[parts[0].name] = reshaped(stored, state[parts[0].name].shape)
        else:
            named[parts[0].name] = stored
    known = (family.discarded, *family.split_off.values())
    spare = [name for name in tensors if name not in table and not any(matches(rule, name) for rule in known)]
    return Converted(named, sorted(spare))


def _split(fused: ReadableTensor, parts: Sequence[Rows]) -> Tensors:
    """In the model's proportions, since the file's rows may be padded. Shapes are checked later."""
    rows, *row_shape = fused.shape or (1,)
    width = math.prod(row_shape)
    edges = accumulate(in_proportion([part.stop - part.start for part in parts], rows), initial=0)
    runs: dict[str, list[Run]] = {}
    for part, (first, end) in sorted(zip(parts, pairwise(edges), strict=True)):
        runs.setdefault(part.name, []).append(Run(fused, first * width, end * width))
    heights = {name: sum(run.stop - run.start for run in its_runs) // width for name, its_runs in runs.items()}
    return {name: splice(runs[name], (height, *row_shape)) for name, height in heights.items()}


def misfit(tensors: Tensors, model: Any, problem: str) -> MisfitError:
    path, class_name = next(iter(tensors.values())).path, type(model).__name__
    if (kind := kind_of_model(tensors)) and kind != kind_of_model(model.state_dict()):
        return MisfitError(
            f"{path} seems to be {kind}, and not the {class_name} that its config describes: {problem}. Name the "
            "diffusers model or pipeline that it is for with --config (config=).",
            is_other_kind=True,
        )
    return MisfitError(
        f"dqc cannot read {path} as the {class_name} that its config describes: {problem}. It may be another model, "
        "or a part of one. For a single file, name the diffusers model that it is a version of with --config (config=)."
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
