"""Place the parts of a single file among a pipeline's components. Their configs come from a diffusers model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from dqc.checkpoint.components import Component
from dqc.checkpoint.foreign import bundles, layers, renaming
from dqc.checkpoint.foreign.bundles import Part, parts_of
from dqc.checkpoint.foreign.gguf import read_gguf
from dqc.checkpoint.foreign.lookalikes import NEVER_GUESSED, MisfitError, kind_of_model
from dqc.checkpoint.foreign.model import decode, read_model
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions, Location
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.checkpoint.tensor_files import ReadableTensor, read_header, some_names
from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object
from dqc.models.classes import CONFIG_KEY
from dqc.models.components import is_denoiser

READERS: dict[str, Callable[[Path], Mapping[str, ReadableTensor]]] = {
    ".safetensors": read_header,
    ".sft": read_header,
    ".gguf": read_gguf,
}


def is_single_file(path: StrPath) -> bool:
    """By its name alone, so that a misspelt one is still reported as a model."""
    return Path(path).suffix.lower() in READERS and not Path(path).expanduser().is_dir()


def refuse_other_file(path: StrPath) -> NoReturn:
    raise DqcError(
        f"{path} is not a .safetensors or .gguf file. dqc reads no other kind, because loading .ckpt or .bin can "
        "run code. For a diffusers model, name its folder."
    )


@dataclass
class FileParts:
    path: Path
    flags: Tensors
    # All but the flags.
    tensors: Tensors
    # Those that no component has taken yet.
    left: list[Part]

    @classmethod
    def read(cls, path: Path) -> FileParts:
        beside = path.with_name(MODEL_CONFIG)
        is_component = path.stem.startswith(("diffusion_pytorch_model", "model")) and beside.is_file()
        if is_component and is_quantized_by_dqc(read_json_object(beside)):
            raise DqcError(f"{path} is part of a dqc checkpoint, and needs its config.json. Name {path.parent}.")
        flags, tensors = bundles.split_flags(dict(READERS[path.suffix.lower()](path)))
        if not (parts := parts_of(tensors)):
            raise DqcError(f"{path} holds no weights, at most what training left. Name a model's file.")
        return cls(path, flags, tensors, parts)

    @property
    def left_names(self) -> str:
        return ", ".join(f"{part.prefix}*" if part.prefix else some_names(part.names) for part in self.left)

    def config_location(self, options: HubOptions) -> Location:
        if options.config:
            return Location(options.config, options)
        weights = decode(self.tensors, {}, self.path)
        # diffusers would take any of these for Stable Diffusion 1.5.
        if len(self.left) == 1 and (kind := kind_of_model(weights)) in NEVER_GUESSED:
            raise DqcError(f"{self.path} seems to be {kind}. Name the pipeline that it is for with --config (config=).")
        usual = renaming.usual_config(weights)
        try:
            subfolder = usual.get("subfolder") or options.subfolder
            return Location(usual["pretrained_model_name_or_path"], replace(options, subfolder=subfolder))
        except DqcError as error:
            raise DqcError(
                f"{self.path.name} holds no configs. Name the diffusers model that it is a version of with --config "
                f"(config=). diffusers guessed one, but {error}"
            ) from error

    def take(self, component: Component, among: list[Part] | None = None) -> StoredModel:
        """Read the first part that fits this component."""
        config = {key: value for key, value in component.read_config().items() if key != CONFIG_KEY}
        config |= bundles.model_settings(self.flags, component.kind)
        errors = {}
        for part in among or self.left:
            try:
                stored = read_model(part.tensors, component.kind, config, self.path, part.prefix)
            except MisfitError as error:
                errors[part.prefix] = error
            else:
                self.left = [other for other in self.left if other is not part]
                return replace(stored, config_folder=component.folder)
        raise errors.get(renaming.DENOISER_PREFIX, next(iter(errors.values())))

    def take_main(self, components: Mapping[str, Component], model_class: Any = None) -> tuple[str, StoredModel]:
        """The denoiser, unless another class was asked for, or the file holds only a VAE or a text encoder."""
        names = [name for name, component in components.items() if component.is_model]
        names.sort(
            key=lambda name: (components[name].kind is not model_class, not is_denoiser(name, components[name].kind))
        )
        errors = []
        for name in names[:1] if model_class or len(self.left) > 1 else names:
            try:
                return name, self.take(replace(components[name], kind=model_class or components[name].kind))
            except MisfitError as error:
                errors.append(error)
        raise min(errors, key=lambda error: error.is_other_kind)

    def take_others(self, components: Mapping[str, Component]) -> dict[str, StoredModel]:
        """Those of these models that a bundle holds beside its denoiser."""
        found = {}
        for name, component in components.items():
            # In the pipelines' order, in case two encoders are alike: CLIP-L comes before CLIP-G.
            parts = sorted(self.left, key=lambda part: ("clip_g" in part.prefix, part.prefix))
            if (named := [part for part in parts if part.prefix]) and not is_denoiser(name, component.kind):
                with suppress(MisfitError):
                    found[name] = self.take(component, named)
        return found

    def require_no_orphan_scales(self) -> None:
        strays = layers.quantized_layers(next((part.tensors for part in self.left if not part.prefix), {}))
        if orphans := [layer for layer, fields in strays.items() if "weight_codes" not in fields]:
            raise DqcError(f"{self.path} holds scales for {some_names(orphans)}, but no such weight. Export it again.")

    def require_all_taken(self, main: str) -> None:
        if self.left:
            raise DqcError(
                f"{self.path.name} also holds {self.left_names}, which would be lost: dqc cannot make a pipeline with "
                f"that from this file and the weights in the --config folder. To take the {main} alone, pass "
                f"--subfolder {main} (subfolder=), or name the pipeline and pass --with {main}=FILE."
            )

    def scheduler_settings(self, scheduler: Component | None, can_change: bool = True) -> dict[str, Any]:
        """A lone model has no scheduler to change, so there the config's scheduler must agree already."""
        if not (wishes := bundles.scheduler_settings(self.flags)):
            return {}
        parameters = inspect.signature(scheduler.kind.__init__).parameters if scheduler else {}
        current = {name: parameter.default for name, parameter in parameters.items()}
        current |= scheduler.read_config() if scheduler else {}
        for flag, settings in wishes.items():
            if not all(key in parameters and (can_change or current[key] == value) for key, value in settings.items()):
                raise DqcError(
                    f"{self.path} holds the flag {flag}, so it needs a scheduler with {settings}, and would otherwise "
                    "make noise. Name a pipeline that has such a scheduler with --config (config=)."
                )
        return {key: value for settings in wishes.values() for key, value in settings.items()}
