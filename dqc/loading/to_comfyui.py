"""From a load plan to ComfyUI's files, one for each denoiser and text encoder, with no model in memory."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from dqc.backends.hardware import best_device
from dqc.checkpoint.foreign import comfy_models
from dqc.checkpoint.foreign.export_comfyui import ComfyUI, is_text_encoder, is_written_pruned, require_known
from dqc.checkpoint.lora import parse_loras
from dqc.checkpoint.maker_names import family_of
from dqc.checkpoint.model_card import CardFacts, Proof
from dqc.checkpoint.new_checkpoint import new_checkpoint
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.io.disk import require_room
from dqc.io.publish import only_with_force, publish_files
from dqc.loading import pruned_h3
from dqc.loading.comfy_file import ComfyFile
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import ready_to_stream
from dqc.plan import Plan
from dqc.planning.description import describe
from dqc.planning.speed_notes import speed_notes

# A component that gets a file -> the components in that file, itself first.
Contents = dict[str, list[str]]
_PRUNED_NOTE = "The file is pruned: a table takes the time embedder's place. Its width is chosen as it is written."


def write_for_comfyui(
    load_plan: LoadPlan,
    out: Path | None,
    device: torch.device,
    force: bool,
    offload: Offload,
    proof: Proof | None = None,
) -> Plan:
    """`out` is a folder, the .safetensors file itself, or None for a dry run."""
    contents = _contents(load_plan)
    written = [component for components in contents.values() for component in components]
    _require_no_lost_merge(load_plan, written)
    tokenizers = {component: _tokenizer(load_plan.source, component) for component in contents}
    plan = _plan(load_plan, {name: pruned_h3.narrowed(load_plan.stream(name).model) for name in _to_prune(load_plan)})
    if out is None:
        return plan
    provenance, inputs = load_plan.provenance, load_plan.input_paths
    file_names = {component: _file_name(load_plan, component, provenance.base_model) for component in contents}
    size = sum(component.bytes for component in plan.components if component.name in written)
    if out.suffix.lower() != ".safetensors":
        output = new_checkpoint(
            out, size, provenance, force, inputs, ComfyUI.name, CardFacts.of(load_plan.source, proof)
        )
    elif proof:
        raise DqcError("A single file has no model card. Pass -o FOLDER, or leave --report out.")
    elif len(file_names) == 1:
        file_names = dict.fromkeys(file_names, out.name)
        inputs += [lora.path for lora in parse_loras(load_plan.lora)]
        output = publish_files(out, only_with_force(out, force), inputs)
    else:
        raise DqcError(
            f"ComfyUI takes {' and '.join(file_names)} as a file each. Pass -o FOLDER, or choose one with --subfolder."
        )
    with output as staging:
        require_room(staging.folder, size, out)
        needed = None if load_plan.choices.awaits_calibration else written
        load_plan = ready_to_stream(load_plan, device, offload, needed)
        with load_plan.unchanged_inputs(), load_plan.verifying(written):
            files = {name: _file(load_plan, contents[name], tokenizers[name]) for name in contents}
            for name, file in files.items():
                header = file.header | {"dqc": provenance.model_dump_json()}
                replace(file, header=header).write(staging.folder / file_names[name], device)
    return _plan(load_plan, {name: files[name].streams[0].model for name in _to_prune(load_plan)})


def _contents(load_plan: LoadPlan) -> Contents:
    """Whatever is quantized. Denoisers go together, since a pipeline needs them all."""
    source, chosen = load_plan.source, list(load_plan.choices.selection)
    contents: Contents = {}
    for component in dict.fromkeys(chosen if set(chosen).isdisjoint(source.denoisers) else source.denoisers + chosen):
        require_known(component, model_class := source.models[component].model_class)
        family = family_of(model_class)
        contents[component] = [component, *(family.split_off if family else ())]
        if absent := [name for name in contents[component] if name not in source.models]:
            raise DqcError(
                f"ComfyUI's file for a {model_class.__name__} also holds the pipeline's {absent[0]}. Name the whole "
                "pipeline, without --subfolder; only what the file needs is downloaded."
            )
    return contents


def _require_no_lost_merge(load_plan: LoadPlan, written: list[str]) -> None:
    for component, changes in load_plan.changes.items():
        lost = component
        if component in written:
            changed = (rows.name for change in changes for rows in change.targets)
            lost = next((name for name in changed if comfy_models.is_left_out(name)), "")
        if lost:
            raise DqcError(
                f"A LoRA changes the {lost}, which is in none of the files for ComfyUI. To merge only the "
                "denoiser's part, aim it there: --lora FILE@transformer."
            )


def _tokenizer(source: Source, component: str) -> dict[str, Tensor]:
    """For a text encoder whose tokenizer ComfyUI takes from the same file."""
    if not (wanted := comfy_models.TOKENIZERS.get(source.models[component].model_class.__name__)):
        return {}
    (tensor, file), location = wanted, source.location
    tokenizer = "tokenizer" + re.sub(r".*?(_\d+)?$", r"\1", component or location.folder.name, count=1)
    folders = [source.folder_of(tokenizer)] if tokenizer in source.components else []
    for folder in (*folders, location.folder / tokenizer, location.folder.parent / tokenizer, location.folder):
        path = folder / file
        if path.is_file() or (path.is_relative_to(location.root) and location.obtain(path)):
            return {tensor: comfy_models.file_as_tensor(path)}
    raise DqcError(
        f"ComfyUI reads this text encoder's tokenizer from the same file, and {location.name} has no "
        f"{tokenizer}/{file}. Copy it there from the language model's own repository."
    )


def _file_name(load_plan: LoadPlan, component: str, base_model: str | None) -> str:
    """ComfyUI lists the files of all models together, so a name says which this is."""
    source, recipe = load_plan.source, load_plan.recipe
    model = re.sub(r"[^\w.-]+", "_", Path(base_model or "model").name.removesuffix(".safetensors"))
    stem = f"{model.lstrip('.')}-{recipe.components.get(component, recipe).method}"
    if is_text_encoder(source.models[component].model_class):
        return f"{stem}-{component or 'text_encoder'}.safetensors"
    return f"{stem}-{component}.safetensors" if len(source.denoisers) > 1 else f"{stem}.safetensors"


def _file(load_plan: LoadPlan, components: list[str], tokenizer: dict[str, Tensor]) -> ComfyFile:
    streams = [load_plan.stream(component) for component in components]
    extras = comfy_models.extra_tensors(streams[0].model) | tokenizer
    if components[0] in _to_prune(load_plan):
        streams[0], extras[comfy_models.TIME_TABLE] = pruned_h3.pruned(streams[0])
    return ComfyFile(streams, extras, comfy_models.header_of(*(stream.model for stream in streams)))


def _to_prune(load_plan: LoadPlan) -> list[str]:
    models = {name: load_plan.stream(name).model for name in _contents(load_plan)}
    return [name for name, model in models.items() if is_written_pruned(load_plan.recipe, name, model)]


def _plan(load_plan: LoadPlan, pruned: dict[str, nn.Module]) -> Plan:
    plan = load_plan.plan
    if pruned:
        models = {name: stream.model for name, stream in load_plan.streams.items()} | pruned
        narrow = describe(models, load_plan.choices.selection)
        sizes = {component.name: component.bytes for component in narrow.components}
        components = tuple(replace(size, bytes=sizes.get(size.name, size.bytes)) for size in plan.components)
        plan = replace(narrow, components=components, notes=(*narrow.notes, *load_plan.source.notes, _PRUNED_NOTE))
    # ComfyUI runs the file, so the speed of dqc's kernels on this device says nothing.
    about_speed = set(speed_notes(plan, best_device()))
    return replace(plan, notes=tuple(note for note in plan.notes if note not in about_speed))
