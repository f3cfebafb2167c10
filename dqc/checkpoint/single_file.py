"""Checkpoints in one file, as diffusers or ComfyUI would open them. Their configs come from a diffusers model."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from dqc.checkpoint.components import Component, list_components, without_components
from dqc.checkpoint.foreign import bundles, layers, renaming
from dqc.checkpoint.foreign.bundles import Part, parts_of
from dqc.checkpoint.foreign.gguf import read_gguf
from dqc.checkpoint.foreign.lookalikes import NEVER_GUESSED, MisfitError, kind_of_model
from dqc.checkpoint.foreign.model import decode, read_model
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions, Location
from dqc.checkpoint.source import ModelFolder, Source
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.checkpoint.tensor_files import ReadableTensor, read_header, some_names
from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object
from dqc.models.classes import CONFIG_KEY
from dqc.models.components import ALONE, is_denoiser

logger = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path], Mapping[str, ReadableTensor]]] = {
    ".safetensors": read_header,
    ".sft": read_header,
    ".gguf": read_gguf,
}


def is_single_file(path: StrPath) -> bool:
    """By its name alone, so that a misspelt one is still reported as a model."""
    return Path(path).suffix.lower() in READERS and not Path(path).expanduser().is_dir()


def open_source(
    model: StrPath, options: HubOptions | None = None, headers_only: bool = False, model_class: Any = None
) -> Source:
    """A folder, a hub id, or a single file. With `model_class`, it is read as that one model."""
    path, options = Path(model).expanduser(), options or HubOptions()
    if not path.is_file():
        if is_single_file(path):
            raise DqcError(f"There is no file {model}. Check the path; a file on the hub must be downloaded first.")
        if options.config:
            raise DqcError(f"--config is for a single-file checkpoint, and {model} is not a file. Leave it out.")
        source = Source.open(model, options, headers_only, model_class)
        if options.workflow and source.pipeline_index is None:
            raise DqcError(f"{model} is a single model, which has no workflows. Leave --workflow (workflow=) out.")
        return source
    if not is_single_file(path):
        raise DqcError(
            f"{model} is not a .safetensors or .gguf file. dqc reads no other kind, because loading .ckpt or .bin can "
            "run code. For a diffusers model, name its folder."
        )
    beside = path.with_name(MODEL_CONFIG)
    is_component = path.stem.startswith(("diffusion_pytorch_model", "model")) and beside.is_file()
    if is_component and is_quantized_by_dqc(read_json_object(beside)):
        raise DqcError(f"{model} is part of a dqc checkpoint, and needs its config.json. Name {path.parent}.")
    source = _open_file(path, options, model_class)
    for note in source.notes:
        logger.warning("%s", note)
    return source


def _open_file(path: Path, options: HubOptions, model_class: Any) -> Source:
    flag_tensors, tensors = bundles.split_flags(dict(READERS[path.suffix.lower()](path)))
    if not (parts := parts_of(tensors)):
        raise DqcError(f"{path} holds no weights, at most what training left. Name a model's file.")
    location = _config_location(path, tensors, options)
    index, components = list_components(location)
    name, stored = _main_model(parts, components, path, flag_tensors, model_class)
    others = {} if model_class else _other_models(parts, components, name, path)
    _require_no_orphan_scales(parts, path)
    if parts and index is not None and not model_class:
        _refuse_unused(parts, path, name)
    models = {name: stored} | others
    wishes = bundles.scheduler_settings(flag_tensors)
    settings = _scheduler_settings(wishes, components.get("scheduler"), path, can_change=bool(others))
    if not others:
        return Source(location, None, {ALONE: models[name]}, {})
    absent = [name for name, one in components.items() if one.is_model and name not in models]
    kept = {name: one for name, one in components.items() if name not in absent}
    return Source(location, without_components(index or {}, absent), models, kept, settings)


def _config_location(path: Path, tensors: Tensors, options: HubOptions) -> Location:
    if options.config:
        return Location(options.config, options)
    weights = decode(tensors, {}, path)
    # diffusers would take any of these for Stable Diffusion 1.5.
    if len(parts_of(tensors)) == 1 and (kind := kind_of_model(weights)) in NEVER_GUESSED:
        raise DqcError(f"{path} seems to be {kind}. Name the pipeline that it is for with --config (config=).")
    usual = renaming.usual_config(weights)
    try:
        subfolder = usual.get("subfolder") or options.subfolder
        return Location(usual["pretrained_model_name_or_path"], replace(options, subfolder=subfolder))
    except DqcError as error:
        raise DqcError(
            f"{path.name} needs the configs of its model, which diffusers takes for {error} If it is another model, or "
            "you have a copy, name that with --config (config=)."
        ) from error


def _main_model(
    parts: list[Part], components: dict[str, Component], path: Path, flag_tensors: Tensors, model_class: Any
) -> tuple[str, StoredModel]:
    """The denoiser, unless another class was asked for, or the file holds only a VAE or a text encoder."""
    names = [name for name, component in components.items() if component.is_model]
    names.sort(
        key=lambda name: (components[name].kind is not model_class, not is_denoiser(name, components[name].kind))
    )
    errors = []
    for name in names[:1] if model_class or len(parts) > 1 else names:
        component = replace(components[name], kind=model_class or components[name].kind)
        try:
            return name, _take(parts, component, path, bundles.model_settings(flag_tensors, component.kind))
        except MisfitError as error:
            errors.append(error)
    raise min(errors, key=lambda error: error.is_other_kind)


def _take(parts: list[Part], component: Component, path: Path, settings: dict[str, Any] | None = None) -> StoredModel:
    """Read the first part that fits this component, and remove it from `parts`."""
    config = {key: value for key, value in component.read_config().items() if key != CONFIG_KEY} | (settings or {})
    errors = {}
    for part in parts:
        try:
            stored = read_model(part.tensors, component.kind, config, path, part.prefix)
        except MisfitError as error:
            errors[part.prefix] = error
        else:
            parts.remove(part)
            return stored
    raise errors.get(renaming.DENOISER_PREFIX, next(iter(errors.values())))


def _other_models(parts: list[Part], components: dict[str, Component], main: str, path: Path) -> dict[str, StoredModel]:
    """The rest of a bundle's pipeline, or nothing if the file and the config's folder together do not hold it all."""
    wanted = {name: one for name, one in components.items() if one.is_model and name not in (main, "safety_checker")}
    # In the pipelines' order, in case two encoders are alike: CLIP-L comes before CLIP-G.
    left = sorted((part for part in parts if part.prefix), key=lambda part: ("clip_g" in part.prefix, part.prefix))
    found = {}
    for name, component in wanted.items():
        with suppress(MisfitError):
            if left and not is_denoiser(name, component.kind):
                found[name] = _take(left, component, path)
    # A part that dqc could not place may be a fine-tuned version of an absent model, so no other stands in for it.
    if absent := [name for name in wanted if name not in found]:
        if left or not found:
            return {}
        folders = {name: ModelFolder(wanted[name]) for name in absent}
        if not all(folder.is_here for folder in folders.values()):
            return {}
        found |= {name: folder.read() for name, folder in folders.items()}
    parts[:] = [*left, *(part for part in parts if not part.prefix)]
    return found


def _require_no_orphan_scales(parts: list[Part], path: Path) -> None:
    strays = layers.quantized_layers(next((part.tensors for part in parts if not part.prefix), {}))
    if orphans := [layer for layer, own in strays.items() if "weight_codes" not in own]:
        raise DqcError(f"{path} holds scales for {some_names(orphans)}, but no such weight. Export it again.")


def _refuse_unused(parts: list[Part], path: Path, main: str) -> NoReturn:
    names = ", ".join(f"{part.prefix}*" if part.prefix else some_names(part.names) for part in parts)
    raise DqcError(
        f"{path.name} also holds {names}, which would be lost: dqc cannot make a pipeline with that from this file and "
        f"the weights in the --config folder. To take the {main} alone, pass --subfolder {main} (subfolder=)."
    )


def _scheduler_settings(
    wishes: dict[str, dict[str, Any]], scheduler: Component | None, path: Path, can_change: bool
) -> dict[str, Any]:
    """A lone model has no scheduler to change, so there the config's scheduler must agree already."""
    if not wishes:
        return {}
    parameters = inspect.signature(scheduler.kind.__init__).parameters if scheduler else {}
    current = {name: one.default for name, one in parameters.items()} | (scheduler.read_config() if scheduler else {})
    for flag, settings in wishes.items():
        if not all(key in parameters and (can_change or current[key] == value) for key, value in settings.items()):
            raise DqcError(
                f"{path} holds the flag {flag}, so it needs a scheduler with {settings}, and would otherwise make "
                "noise. Name a pipeline that has such a scheduler with --config (config=)."
            )
    return {key: value for settings in wishes.values() for key, value in settings.items()}
