"""From a load plan to a live pipeline or model."""

from __future__ import annotations

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dqc.calibration import CalibrationData, Fitted, calibrate, calibration_sampling
from dqc.checkpoint.configs import mark_quantized
from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.layout import disk_tensors, tied_names
from dqc.checkpoint.manifest import Provenance, verifying
from dqc.checkpoint.provenance import note_provenance, provenance_of_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.offload import Offload, offload_pipeline, run_with_offload
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.loading.load_plan import LoadPlan
from dqc.loading.pipelines import build_pipeline
from dqc.loading.stream import Stream
from dqc.models.components import ALONE
from dqc.planning import convert
from dqc.planning.recipe import Recipe


def load_into_memory(
    load_plan: LoadPlan,
    device: torch.device,
    pin: tuple[str, ...],
    round_first: bool = True,
    offload: Offload = Offload.NONE,
) -> Any:
    """`offload` is for a pipeline, and is not AUTO: `run_with_offload` settles that."""
    home = offload.home(device)
    load_plan = ready_to_stream(load_plan, device)
    # Tensors made in inference mode could never be updated outside it.
    with torch.inference_mode(False), verifying(quantized_files(load_plan.source)):
        for stream in load_plan.streams.values():
            convert.choose_backends(stream.model, pin, device)  # First, so that its trials do not add to the peak.
        models = {name: fill(name, stream, device, round_first, home) for name, stream in load_plan.streams.items()}
        return offload_pipeline(assemble(load_plan, models, home), offload, device)


def quantized_files(source: Source) -> list[Path]:
    """Damaged codes still decode to plausible weights, so only a checksum can tell. Other files may be swapped."""
    return [path for stored in source.models.values() if stored.quantization for path in stored.files]


def provenance_of(load_plan: LoadPlan) -> Provenance:
    provenance, recipe = provenance_of_source(load_plan.source, load_plan.lora), load_plan.recipe
    return provenance if recipe == Recipe(method="none") else provenance.model_copy(update={"recipe": recipe.to_dict()})


def ready_to_stream(load_plan: LoadPlan, device: torch.device, offload: Offload = Offload.AUTO) -> LoadPlan:
    """The same plan, with the weights downloaded and the layers calibrated, where either was still to do."""
    choices = load_plan.recipe, load_plan.dtype, load_plan.lora, load_plan.layout
    if not load_plan.source.is_here:
        load_plan = LoadPlan.of(load_plan.source.downloaded(), *choices)
    if load_plan.awaits_calibration:
        load_plan = LoadPlan.of(load_plan.source, *choices, fitted=_calibrate(load_plan, device, offload))
    return load_plan


def _calibrate(load_plan: LoadPlan, device: torch.device, offload: Offload) -> Fitted:
    source, dtype, lora = load_plan.source, load_plan.dtype, load_plan.lora
    if source.pipeline_index is None:
        raise DqcError(
            f"Calibration generates samples, and {source.location.name} is a single model. Name the whole pipeline, "
            "or load the model and call dqc.quantize(model, recipe, inputs=[...])."
        )
    sampling = calibration_sampling(partial(Sampling.of, source), load_plan.recipe.calibration)
    prompts = [sample.prompt for sample in sampling.samples]
    key = source_key(source), lora_key(lora), dtype, prompts, sampling.arguments, sampling.scheduler
    all_static = load_plan.layout is not None  # Other tools' layouts have static scales for all layers or none.

    def attempt(mode: Offload) -> Fitted:
        def data() -> CalibrationData:
            pipe = load_into_memory(LoadPlan.of(source, None, dtype, lora), device, (), offload=mode)
            return CalibrationData(pipe, sampling)

        return calibrate(load_plan.selection, data, Cache.named("calibration"), key, all_static)

    return run_with_offload(offload, device, LoadPlan.of(source, None, dtype).plan, attempt)


def assemble(load_plan: LoadPlan, models: dict[str, nn.Module], device: torch.device) -> Any:
    """The lone model, or the pipeline around the models that dqc loaded."""
    provenance = provenance_of(load_plan)
    for model in models.values():
        note_provenance(model, provenance)
    if load_plan.source.pipeline_index is None:
        return models[ALONE]
    return build_pipeline(load_plan.source, models, load_plan.dtype).to(device)


def fill(
    component: str, stream: Stream, device: torch.device, round_first: bool, home: torch.device | None = None
) -> nn.Module:
    """The stream's model, with its tensors in place. They are quantized on `device`, and kept there or at `home`."""
    allocate(stream.model, home or device)
    targets = disk_tensors(stream.model)
    with progress.task(f"Loading {component}", stream.nbytes) as advance:
        for name, start, values in chain.from_iterable(stream.pieces(device, round_first)):
            targets[name].view(-1)[start : start + values.numel()].copy_(values.reshape(-1))
            advance(values.nbytes)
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
