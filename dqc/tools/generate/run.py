"""A whole run, in order: check all that can be checked, load, and write each file as soon as it is made."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from dqc import api
from dqc.backends import parse_pin
from dqc.backends.hardware import best_device, parse_device
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, RunError
from dqc.generation.generator import Generator
from dqc.generation.media import Media
from dqc.generation.offload import Offload, run_with_offload
from dqc.generation.prompts import MAX_SEED, Prompts
from dqc.generation.sampling import Sample, Sampling
from dqc.io import progress
from dqc.io.text import StrPath
from dqc.loading.dtypes import dtype_of, parse_dtypes
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory, ready_to_stream
from dqc.models.components import main_component
from dqc.models.pipeline_info import FRAME_RATES
from dqc.planning.recipe import Recipe
from dqc.tools.generate.fitting import card_of, fitted
from dqc.tools.generate.outputs import Outputs
from dqc.tools.generate.settings import Settings
from dqc.tools.keywords import with_flat_keywords
from dqc.tools.runs.options import LoadingOptions, SamplingOptions

logger = logging.getLogger(__name__)
BATCH_ARGUMENT = re.compile(r"num_\w+_per_prompt|batch_size")
MAX_FPS = 1000


@dataclass(frozen=True)
class Written:
    path: Path
    prompt: str | None
    seed: int
    seconds: float


@with_flat_keywords
def generate(
    model: StrPath,
    recipe: Recipe | None,
    prompts: Prompts | None,
    *,
    out: Path,
    seed: int = 0,
    vram: str | None = None,
    fps: float | None = None,
    compile: bool = False,
    force: bool = False,
    announce: Callable[[str], None] = lambda line: None,
    sampling: SamplingOptions,
    loading: LoadingOptions,
) -> list[Written]:
    outputs = Outputs(out.expanduser(), force)
    device, pin = parse_device(loading.device or best_device()), parse_pin(loading.backend)
    card = None if vram is None else card_of(vram, device)
    if card and (recipe or loading.offload != Offload.AUTO):
        raise DqcError("--vram chooses the recipe and the offloading. Leave it out, or leave those out.")
    source = open_source(model, loading.hub_options(), headers_only=True)
    chosen = _sampling(source, prompts, seed, sampling)
    _check_fps(fps, chosen)
    outputs.check(source, chosen)
    if card:
        recipe, loading = fitted(model, source, card, device, chosen, loading)
        announce(f"Chose the recipe {json.dumps(recipe.to_dict())} and --offload {loading.offload}.")
        if recipe.method != "none":
            announce("Each run quantizes anew. `dqc fit` prints the commands that do it once.")
    offload, dtype = Offload.parse(loading.offload), None if loading.dtype is None else parse_dtypes(loading.dtype)
    load_plan = LoadPlan.of(source, recipe, dtype, loading.lora)
    if dtype is None:
        load_plan.warn_if_fp32(device)
    settings = Settings.of(model, load_plan, chosen, sampling)
    for sample in chosen.samples:
        outputs.check_note(settings.note_for(sample))
    outputs.make_folder()

    pending, files = list(chosen.samples), list[Written]()
    main_dtype = dtype_of(load_plan.dtype, main_component(source.kinds))

    def attempt(mode: Offload) -> None:
        # A copy of the plan, which would otherwise keep the models of an attempt that ran out of memory.
        pipe = load_into_memory(replace(ready), device, pin, round_first=False, offload=mode)
        if compile:
            api.compile_blocks(pipe)
        generator = Generator(pipe, chosen, device, main_dtype)
        while pending:
            sample = pending[0]
            media, seconds = _generate_one(generator, sample)
            for path in outputs.write(_at_rate(media, fps), outputs.path_of(sample, chosen), settings.note_for(sample)):
                files.append(Written(path, sample.prompt, sample.seed, seconds))
                announce(f"Wrote {path} (seed {sample.seed}, {seconds:.1f} s)")
            del pending[0]

    plan = load_plan.plan
    ready = ready_to_stream(load_plan, device, offload)
    run_with_offload(offload, device, plan, attempt)
    return files


def _sampling(source: Source, prompts: Prompts | None, seed: int, options: SamplingOptions) -> Sampling:
    if not 0 <= seed <= MAX_SEED:
        raise DqcError(f"The seed must be from 0 to {MAX_SEED}.")
    seeds = 1 if options.seeds is None else options.seeds
    sampling = Sampling.of(source, prompts, first_seed=seed, **dict(replace(options, seeds=seeds)))
    if prompts is None and sampling.pipeline.condition:
        raise DqcError("There is no prompt. Pass --prompt TEXT, or --prompts FILE.")
    for name, value in sampling.arguments.items():
        if BATCH_ARGUMENT.fullmatch(name) and value != 1:
            raise DqcError(f"With {name}, no seed would give one of the files again. Pass --seeds {value} instead.")
    return sampling


def _check_fps(fps: float | None, sampling: Sampling) -> None:
    if fps is None:
        return
    if not (math.isfinite(fps) and 1 <= fps <= MAX_FPS):
        raise DqcError(f"--fps must be from 1 to {MAX_FPS}.")
    if argument := next((name for name in FRAME_RATES if name in sampling.pipeline.arguments), None):
        raise DqcError(f"{sampling.pipeline.name} makes its clips for a rate. Pass --arg {argument}={fps:g} instead.")


def _at_rate(media: Media, fps: float | None) -> Media:
    if fps is None or not media.is_video:
        return media
    if media.rate:
        logger.warning("This model makes %g frames a second, so --fps is not used.", media.rate)
        return media
    return replace(media, durations=(1000 / fps,) * len(media.frames))


def _generate_one(generator: Generator, sample: Sample) -> tuple[Media, float]:
    total = len(generator.sampling.samples)
    with progress.task(f"Generating {sample.index + 1} of {total}" if total > 1 else "Generating", 1) as advance:

        def on_step(latents: Tensor) -> Tensor:
            if not latents.isfinite().all():  # At once, since a clip's other steps can take an hour.
                raise _not_finite(sample, generator.dtype, "the denoiser")
            advance(1 / len(generator.pipe.scheduler.timesteps))
            return latents

        result = generator.generate(sample, on_step)
    if not result.media.finite:
        raise _not_finite(sample, generator.dtype, "the pipeline")
    return result.media, result.seconds


def _not_finite(sample: Sample, dtype: torch.dtype, maker: str) -> RunError:
    cure = "--dtype bfloat16" if dtype == torch.float16 else "--dtype bfloat16,vae=float32, or a wider format"
    return RunError(f"With seed {sample.seed}, {maker} gave NaN or infinity, so that file is not written. Try {cure}.")
