"""The other components that a denoiser's single file holds, such as LTX-2's connectors. They are scored with it."""

from __future__ import annotations

from dataclasses import replace

from dqc.checkpoint.file_parts import FileParts, is_single_file
from dqc.checkpoint.foreign.comfy_models import is_left_out
from dqc.checkpoint.foreign.lookalikes import MisfitError
from dqc.checkpoint.foreign.model import read_model
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.maker_names import maker_tensors
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.models.classes import CONFIG_KEY, build_on_meta
from dqc.models.components import ALONE
from dqc.tools.runs.base import Model


def split_off_of(checkpoint: Source, reference: Model) -> dict[str, Source]:
    """By the reference's component that each replaces. `checkpoint` is of one model."""
    denoiser, found = checkpoint.models[ALONE], {}
    if not is_single_file(path := denoiser.origin):
        return {}
    for name, part in FileParts.read(path).split_off(denoiser.model_class).items():
        if name not in reference.describe().classes:
            raise DqcError(
                f"{path.name} also holds a {name}, and the reference has none. Compare it with its original."
            )
        original = reference.component(name)
        config = {key: value for key, value in original.config.items() if key != CONFIG_KEY}
        tensors = part.tensors | _kept_elsewhere(original, part.tensors)
        try:
            stored = read_model(tensors, original.model_class, config, path, part.prefix)
        except MisfitError as error:
            raise DqcError(f"{path.name} also holds the {name}, but not as the reference has it. {error}") from error
        found[name] = replace(checkpoint, models={ALONE: stored})
    return found


def _kept_elsewhere(original: StoredModel, held: Tensors) -> Tensors:
    """The reference's tensors for what ComfyUI keeps with the text encoder, unless the file has that too."""
    table = maker_tensors(build_on_meta(original.model_class, original.config))
    names = {makers_name: parts[0].name for makers_name, parts in table.items() if is_left_out(parts[0].name)}
    if any(key.endswith(tuple(names)) for key in held):
        return {}
    return {makers_name: original.tensors[name] for makers_name, name in names.items() if name in original.tensors}
