"""A whole tuning, in order: check, rank, search, confirm, write."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.layout import parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.errors import DqcError
from dqc.generation.sampling import Sample, Sampling
from dqc.io.sizes import format_bytes, parse_bytes
from dqc.io.text import StrPath
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import ready_to_stream
from dqc.planning.recipe import Calibration, Recipe, RecipeLike
from dqc.tools.compare.candidates import REFERENCE, Candidate
from dqc.tools.compare.command import python_call
from dqc.tools.compare.model_run import Conditions, ModelRun
from dqc.tools.compare.scoring import Scorer
from dqc.tools.environment import describe_environment
from dqc.tools.ranks import joined
from dqc.tools.report.schema import Gates
from dqc.tools.tune import output
from dqc.tools.tune.schema import Point, RaisedLayer, Tuning
from dqc.tools.tune.search import Search

# In standard errors: how clearly the search must meet the budget, at first and after each failed confirmation.
MARGINS = (1.5, 3.0, 4.5)
# Each set of samples has seeds of its own, none of which `compare` or calibration uses.
SEED_STRIDE = 1 << 24
MOST_CALIBRATION_PROMPTS = 32


def tune(
    model: StrPath,
    recipe: RecipeLike,
    prompts: Sequence[str] | StrPath | None = None,
    *,
    max_lpips: float | None = None,
    min_ssim: float | None = None,
    min_psnr: float | None = None,
    max_size: int | str | None = None,
    fused: bool = False,
    out: StrPath | None = None,
    force: bool = False,
    seeds: int | None = None,
    steps: int | None = None,
    scheduler: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str = "bfloat16",
    device: torch.device | str | None = None,
    backend: str | None = None,
    lpips_weights: StrPath | None = None,
    lpips_size: int | None = None,
    distributed: bool = False,
    revision: str | None = None,
    variant: str | None = None,
    local_files_only: bool = False,
    command: str | None = None,
) -> Tuning:
    """Raise the layers of `recipe` that matter most, until the gates are met or `max_size` is used. See docs/tuning.md.

    The result has the `recipe`, and says whether it `passed`. With `out`, the recipe and its report are written
    there, and an interrupted run resumes. With `fused`, Q, K and V are treated alike, as servers that fuse
    them need. The other arguments mean what they do for `compare`.
    """
    command, start = command or python_call(tune, locals()), time.perf_counter()
    gates, base = Gates.checked(max_lpips, min_ssim, min_psnr), Recipe.of(recipe)
    max_bytes = None if max_size is None else parse_bytes(str(max_size))
    if gates == Gates() and max_bytes is None:
        raise DqcError("There is no budget to tune for. Pass --max-lpips, --min-ssim, --min-psnr or --max-size.")
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(distributed))
        device = parse_device(device or ranks.device())
        scorer = Scorer.create(gates, lpips_weights, lpips_size, device, download=not local_files_only)
        source = open_source(model, HubOptions(revision, variant, local_files_only=local_files_only))
        sampling = Sampling.of(source, prompts, seeds, steps, scheduler, arguments)
        conditions = Conditions(sampling, device, parse_dtype(dtype), parse_pin(backend), False, False, probes=0)
        work = stack.enter_context(output.work_folder(out, force, source.location.folder, ranks.is_first))

        searched, *unseen = _sets_of_samples(sampling.samples)
        if LoadPlan.of(source, base, conditions.dtype).awaits_calibration:
            base = _sampled_alike(base, searched if prompts else (), steps, scheduler, arguments)
            if ranks.is_first:  # The others then find it in the cache, if they share one.
                ready_to_stream(LoadPlan.of(source, base, conditions.dtype), device)
            ranks.from_first(None)
        reference = ModelRun(Candidate(REFERENCE, source, None), conditions, work)
        search = Search(reference, base, gates, scorer, ranks, searched, work)
        search.rank_layers(math.inf if max_bytes is None else max_bytes, fused)
        length, confirmed, tries = _find(search, unseen)

        failures, raised = list(confirmed.failures), _raised_layers(search, length)
        if max_bytes is not None and confirmed.weight_bytes > max_bytes:
            failures.append(f"even the base recipe takes {format_bytes(confirmed.weight_bytes)}")
        tuning = Tuning(
            passed=not failures,
            failures=failures,
            model=str(model),
            recipe=search.recipe(length),
            gates=gates,
            max_bytes=max_bytes,
            reference_bytes=reference.plan.bytes,
            confirmed=confirmed,
            base=search.score(0, unseen[tries - 1])[0],
            frontier=[search.point(length) for length in sorted(search.scored)],
            raised=raised,
            lpips=scorer.setup,
            notes=[*filter(None, [scorer.note]), *_notes(searched, unseen[0], tries, raised)],
            seconds=time.perf_counter() - start,
            environment=describe_environment(device) | {"ranks": str(ranks.size)},
            command=command,
        )
        if out is not None and ranks.is_first:
            output.publish(tuning, out)
        return ranks.from_first(tuning)


def _find(search: Search, unseen: Sequence[Sequence[Sample]]) -> tuple[int, Point, int]:
    """The recipe's length, its score on samples that the search never saw, and how many such sets that took."""
    last = len(search.path)
    if search.gates == Gates():
        for length in (0, last // 8, last // 4, last // 2, last):  # Only for the plot.
            search.point(length)
        return last, search.score(last, unseen[0])[0], 1
    least = 0
    for tries, (margin, samples) in enumerate(zip(MARGINS, unseen, strict=True), 1):
        length = search.shortest(least, margin)
        search.point(length)
        confirmed = search.score(length, samples)[0]
        if not confirmed.failures or length == last or tries == len(MARGINS):
            break
        least = min(length + 1 + length // 4, last)
    return length, confirmed, tries


def _sets_of_samples(samples: Sequence[Sample]) -> list[list[Sample]]:
    """The search's samples, then those of each confirmation. The search gets every second prompt."""
    prompts = list(dict.fromkeys(sample.prompt for sample in samples))
    halves = set(prompts[0::2]), set(prompts[1::2] or prompts)
    sets = []
    for number in range(1 + len(MARGINS)):
        own = (sample for sample in samples if sample.prompt in halves[number > 0])
        sets.append([replace(s, index=index, seed=SEED_STRIDE * (number + 1) + index) for index, s in enumerate(own)])
    return sets


def _sampled_alike(
    recipe: Recipe,
    samples: Sequence[Sample],
    steps: int | None,
    scheduler: str | None,
    arguments: Mapping[str, Any] | None,
) -> Recipe:
    """The recipe must say how it was calibrated, or `dqc quantize` would not make what was scored."""
    if recipe.calibration != Calibration():
        return recipe
    prompts = tuple(dict.fromkeys(str(sample.prompt) for sample in samples))[:MOST_CALIBRATION_PROMPTS]
    plain = json.loads(json.dumps(dict(arguments or {}), default=str))
    seeds = -(-8 // len(prompts)) if 0 < len(prompts) < 8 else None
    calibration = Calibration(prompts=prompts or None, seeds=seeds, steps=steps, scheduler=scheduler, arguments=plain)
    return recipe.model_copy(update={"calibration": calibration})


def _raised_layers(search: Search, length: int) -> list[RaisedLayer]:
    total = sum(rungs[0].effect for rungs in search.ladders.values()) or 1
    pairs = ((search.ladders[name][0], top) for name, top in {m.layer: m.higher for m in search.path[:length]}.items())
    return [
        RaisedLayer(
            name=", ".join(row.full_name for row in base.rows),
            before=base.rows[0].label,
            after=top.rows[0].label,
            added_bytes=top.bytes - base.bytes,
            share_before=base.effect / total,
            share_after=top.effect / total,
        )
        for base, top in pairs
    ]


def _notes(
    searched: Sequence[Sample], unseen: Sequence[Sample], tries: int, raised: list[RaisedLayer]
) -> Iterator[str]:
    if slowed := sum("weight-only" in layer.after and "weight-only" not in layer.before for layer in raised):
        yield f"{slowed} layers became weight-only. That costs no bytes, but speed on cards with the format built in."
    if searched[0].prompt is not None and searched[0].prompt == unseen[0].prompt:
        yield "With one prompt, only the seeds of the confirmation were new. Give more prompts."
    if len(unseen) < 6:
        yield f"The confirmation has only {len(unseen)} samples, so its score is rough. Add prompts or --seeds."
    if tries > 1:
        yield f"The first {tries - 1} of {tries} recipes failed their confirmation; each was confirmed on new seeds."
