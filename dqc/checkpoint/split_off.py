"""The other components that a denoiser's single file holds, such as LTX-2's connectors.

diffusers has moved them out of the denoiser, but they may have been fine-tuned or quantized with it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from dqc.checkpoint.components import Component
from dqc.checkpoint.file_parts import FileParts, is_single_file
from dqc.checkpoint.foreign import comfy
from dqc.checkpoint.foreign.bundles import Part
from dqc.checkpoint.foreign.comfy_models import is_left_out
from dqc.checkpoint.foreign.lookalikes import MisfitError
from dqc.checkpoint.foreign.model import read_model
from dqc.checkpoint.maker_names import family_of, maker_tensors
from dqc.checkpoint.source import ModelFolder
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.models.classes import CONFIG_KEY, build_on_meta


def split_off_of(denoiser: StoredModel) -> dict[str, Part]:
    """By the component that each is."""
    if not is_single_file(denoiser.origin):
        return {}
    return _parts(FileParts.read(denoiser.origin), denoiser.model_class)


def read_split_off(denoiser: StoredModel, name: str, part: Part, original: StoredModel) -> StoredModel:
    """As a version of `original`."""
    config = {key: value for key, value in original.config.items() if key != CONFIG_KEY}
    whole = _completed(part, original.model_class, config, lambda: original)
    try:
        return read_model(whole.tensors, original.model_class, config, denoiser.origin, whole.prefix)
    except MisfitError as error:
        raise DqcError(
            f"{denoiser.origin.name} also holds the {name}, but not as the original has it. {error}"
        ) from error


def take_split_off(
    file: FileParts, denoiser_class: type, components: Mapping[str, Component], is_pipeline_named: bool
) -> dict[str, StoredModel]:
    """Those of these models that came with the denoiser. A pipeline that was only guessed lends them no weights."""
    found = {}
    for name, part in _parts(file, denoiser_class).items():
        if (component := components.get(name)) is None:
            continue
        if is_pipeline_named:
            part = _completed(part, component.kind, component.read_config(), ModelFolder(component).read)
        try:
            found[name] = file.take(component, [part])
        except MisfitError as error:
            raise DqcError(
                f"{file.path.name} also holds part of the {name}, but not the whole. Say where that comes from "
                f"with --with {name}=FILE, which may name the pipeline itself."
            ) from error
        file.left = [other for other in file.left if not part.tensors.keys() >= set(other.names)]
    return found


def _parts(file: FileParts, denoiser_class: type) -> dict[str, Part]:
    family, parts = family_of(denoiser_class), {}
    for name, pattern in family.split_off.items() if family else ():
        inside = re.compile(rf"(.*\.)?(?=(?:{pattern})\.)")
        if tensors := {key: tensor for key, tensor in file.tensors.items() if inside.match(key)}:
            markers = {key: tensor for key, tensor in file.tensors.items() if comfy.is_description(key)}
            # Some may lie under the denoiser's prefix, and others at the top.
            prefix = max((match[0] for match in map(inside.match, tensors) if match), key=len)
            parts[name] = Part(prefix, markers | tensors)
    return parts


def _completed(part: Part, model_class: Any, config: dict[str, Any], original: Callable[[], StoredModel]) -> Part:
    """With the original's tensors for what ComfyUI keeps with the text encoder, unless the file has that too."""
    table = maker_tensors(build_on_meta(model_class, config))
    names = {makers_name: pieces[0].name for makers_name, pieces in table.items() if is_left_out(pieces[0].name)}
    if not names or any(key.endswith(tuple(names)) for key in part.tensors):
        return part
    tensors = original().tensors
    lent = {makers_name: tensors[name] for makers_name, name in names.items() if name in tensors}
    return Part(part.prefix, part.tensors | lent)
