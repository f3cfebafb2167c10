"""From a load plan to a live pipeline or model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from dqc.calibration import CalibrationData, calibration_sampling
from dqc.checkpoint.components import self_contained
from dqc.checkpoint.configs import load_generation_config, mark_quantized
from dqc.checkpoint.layout import disk_tensors, tied_names
from dqc.checkpoint.provenance import note_provenance
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import memory_mapped
from dqc.errors import DqcError, first_line
from dqc.generation.offload import Offload, offload_pipeline, run_with_offload
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.loading.casts import cast_between_components
from dqc.loading.choices import Choices
from dqc.loading.load_plan import LoadPlan
from dqc.loading.stream import Stream, copy_pieces
from dqc.models.classes import find_class
from dqc.models.components import ALONE
from dqc.models.groups import MEMBER_CLASSES, member_names
from dqc.models.pipeline_info import PipelineInfo
from dqc.planning import convert


def load_into_memory(
    load_plan: LoadPlan,
    device: torch.device,
    pin: tuple[str, ...],
    round_first: bool = True,
    offload: Offload = Offload.NONE,
    received: Mapping[str, nn.Module] | None = None,
) -> Any:
    """`offload` is not AUTO: `run_with_offload` settles that. `received` are models that a peer has filled."""
    home, models = offload.home(device), dict(received or {})
    unread = [name for name in load_plan.source.models if name not in models]
    load_plan = ready_to_stream(load_plan, device, components=unread)
    source = load_plan.source
    # Tensors made in inference mode could never be updated outside it.
    with torch.inference_mode(False), load_plan.verifying(unread):
        streams = {name: load_plan.stream(name) for name in unread}
        for stream in streams.values():
            convert.choose_backends(stream.model, pin, device)  # First, so that its trials do not add to the peak.
        for name, stream in streams.items():
            can_map = home.type == "cpu" and name not in load_plan.changed
            models[name] = fill(name, stream, device, round_first, home, can_map)
        for name, model in models.items():
            load_generation_config(model, source.models[name])
        note_provenance(models, load_plan.provenance)
        result = models[ALONE] if source.pipeline_index is None else build_pipeline(source, models).to(home)
        if isinstance(load_plan.dtype, dict):
            cast_between_components(result)
        return offload_pipeline(result, offload, device)


def ready_to_stream(
    load_plan: LoadPlan,
    device: torch.device,
    offload: Offload = Offload.AUTO,
    components: Collection[str] | None = None,
) -> LoadPlan:
    """The same plan, with `components` (by default all) downloaded, the folds fitted and the layers calibrated."""
    if (source := load_plan.source.downloaded(components)) is not load_plan.source:
        load_plan = replace(load_plan, source=source)
    if load_plan.choices.drafts:
        load_plan = replace(load_plan, choices=load_plan.choices.folded(load_plan.merged, lambda component: device))
    if load_plan.choices.awaits_calibration:
        load_plan = replace(load_plan, choices=_calibrate(load_plan, device, offload))
    return load_plan


def _calibrate(load_plan: LoadPlan, device: torch.device, offload: Offload) -> Choices:
    source = load_plan.source
    if source.pipeline_index is None:
        raise DqcError(
            f"Calibration generates samples, and {source.location.name} is a single model. Name the whole pipeline, "
            "or load the model and call dqc.quantize(model, recipe, inputs=[...])."
        )
    sampling = calibration_sampling(partial(Sampling.of, source), load_plan.recipe.calibration)
    prompts = [sample.prompt for sample in sampling.samples]
    key = load_plan.input_key, load_plan.dtype, prompts, sampling.arguments, sampling.scheduler
    all_static = load_plan.layout is not None  # Other tools' layouts have static scales for all layers or none.
    unquantized = partial(replace, load_plan, choices=Choices())  # Not kept, since it would keep its filled models.

    def attempt(mode: Offload) -> Choices:
        def data() -> CalibrationData:
            return CalibrationData(load_into_memory(unquantized(), device, (), offload=mode), sampling)

        return load_plan.choices.calibrated(data, Cache.named("calibration"), key, all_static)

    return run_with_offload(offload, device, unquantized().plan, attempt)


def build_pipeline(source: Source, models: Mapping[str, nn.Module]) -> Any:
    """Around all of its models. diffusers loads only the parts that have no weights."""
    index, parts = self_contained(source.pipeline_index or {}), dict[str, Any](models)
    for name, entry in index.items():
        if name in parts and isinstance(entry, list) and entry[1] in MEMBER_CLASSES:
            members = [parts.pop(member) for member in member_names(name, models.__contains__)]
            parts[name] = find_class(*entry[:2])(members).eval()
    accessories = {name: (kind, source.folder_of(name)) for name, kind in source.accessories.items()}
    try:
        if source.scheduler_settings:
            parts["scheduler"] = source.accessories["scheduler"].from_config(source.scheduler_config())
        return PipelineInfo.of_index(index).build(index, source.location.folder, parts, accessories)
    except (OSError, ValueError, ImportError) as error:
        raise DqcError(f"diffusers cannot load the rest of {source.location.name}: {first_line(error)}") from error


def fill(
    component: str, stream: Stream, device: torch.device, round_first: bool, home: torch.device, can_map: bool = False
) -> nn.Module:
    """The stream's model, with its tensors in place. They are quantized on `device`, and kept at `home`.

    With `can_map`, those that need no cast stay in their files, as under `from_pretrained`, and are read only to check.
    """
    allocate(stream.model, home)
    targets, state = disk_tensors(stream.model), stream.model.state_dict(keep_vars=True)
    if can_map:
        uncast = {name: stored for name, stored in stream.stored.items() if stored.dtype == targets[name].dtype}
        for name, values in memory_mapped(uncast).items():
            state[name].data = values
            del targets[name]
    with progress.task(f"Loading {component}", stream.nbytes) as advance:
        copy_pieces(chain.from_iterable(stream.pieces(device, round_first)), targets, advance)
    mark_quantized(stream.model)
    return stream.model


def allocate(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps ties, and the buffers that the constructor computed."""
    state = model.state_dict(keep_vars=True)
    for names in tied_names(model):
        if isinstance(blank := state[names[0]], nn.Parameter):
            real = nn.Parameter(torch.empty(blank.shape, dtype=blank.dtype, device=device), blank.requires_grad)
            for owner, _, field in (name.rpartition(".") for name in names):
                model.get_submodule(owner).register_parameter(field, real)
    model.to(device)
