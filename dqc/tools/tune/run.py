"""A whole tuning, in order: check, search, confirm, write."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from dqc.errors import DqcError
from dqc.generation.prompts import Prompts
from dqc.generation.sampling import Sample
from dqc.io.cache import Cache
from dqc.io.sizes import parse_bytes
from dqc.io.text import StrPath
from dqc.io.words import Goal
from dqc.planning.recipe import Calibration, Recipe, RecipeLike
from dqc.tools.environment import describe_environment
from dqc.tools.keywords import with_flat_keywords
from dqc.tools.metrics import METRICS
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.ranks import joined
from dqc.tools.runs.candidates import find_reference, name_of
from dqc.tools.runs.command import python_call
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.runs.options import LoadingOptions, SamplingOptions
from dqc.tools.tune import output
from dqc.tools.tune.page import worst_pairs
from dqc.tools.tune.schema import Tuning
from dqc.tools.tune.search import tune_for_size
from dqc.tools.tune.speed_options import SpeedOptions
from dqc.tools.tune.speed_outcome import tune_for_speed
from dqc.tools.tune.task import Task, sets_of_samples

MOST_CALIBRATION_PROMPTS = 32


@with_flat_keywords
def tune(
    model: StrPath | Any,
    recipe: RecipeLike | None = None,
    prompts: Prompts | None = None,
    *,
    goal: str = "size",
    max_size: int | str | None = None,
    fused: bool = False,
    compile: bool = False,
    attention: str | None = None,
    step_cache: float | str | Sequence[int] | None = None,
    out: StrPath | None = None,
    force: bool = False,
    command: str | None = None,
    gates: Gates,
    metrics: MetricOptions,
    sampling: SamplingOptions,
    loading: LoadingOptions,
) -> Tuning:
    """Find the smallest recipe (`goal="size"`) or the fastest (`goal="speed"`) within a budget. See docs/tuning.md.

    For size, the layers of `recipe` that matter most are promoted, until the gates are met or `max_size` is used.
    For speed, `recipe` is optional, and `compile` times compiled blocks. `attention` and `step_cache` fix those keys,
    which the search for speed otherwise chooses. With `fused`, Q, K and V are treated alike, as servers that fuse them
    need. With `out`, the recipe and its report are written there, and an interrupted run resumes. The result has the
    `recipe`, and says whether it `passed`. The other arguments mean what they do for `compare`.
    """
    command, start = command or python_call(tune, locals()), time.perf_counter()
    base = None if recipe is None else Recipe.of(recipe)
    fixed = Recipe.of({"method": "none", "attention": attention, "step_cache": step_cache})
    max_bytes = None if max_size is None else parse_bytes(str(max_size))
    aim = _checked_goal(goal, base, gates, max_bytes, compile)
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(loading.distributed))
        original, conditions = find_reference(model, prompts, sampling, loading, ranks)
        scorer = Scorer.create(gates, metrics, conditions.device, not loading.local_files_only)
        work = stack.enter_context(output.work_folder(out, force, original.describe().folders, ranks.is_first))
        reference = ModelRun.prepare(original, conditions, Cache(work))
        searched, *unseen = sets_of_samples(conditions.sampling.samples)
        task = Task(reference, gates, scorer, ranks, searched, unseen, max_bytes, fused)

        if base:
            base = Recipe.of(base.to_dict() | fixed.to_dict() | {"method": base.method, "tuned_for": None})
            base = _sampled_alike(base, searched if prompts else (), sampling)
        choices = SpeedOptions.of(reference, base or fixed, base is None, max_bytes) if aim is Goal.SPEED else None
        if base and _calibrates(base):
            if ranks.is_first:  # The others then find it in the cache, if they share one.
                reference.prepare_recipe(base, "the base recipe")
            ranks.from_first(None)
        outcome = tune_for_speed(task, choices, compile, base) if choices else tune_for_size(task, base or fixed)

        failures = [*outcome.confirmed.failures, *outcome.failures]
        usage = ranks.from_first(reference.usage(unseen[outcome.tries - 1][0]) if ranks.is_first else None)
        applied = gates.with_defaults(outcome.confirmed)
        notes = [*scorer.notes, *applied.notes_on_defaults(gates), *outcome.notes]
        tuning = Tuning(
            passed=not failures,
            failures=failures,
            model=name_of(model),
            recipe=outcome.recipe.with_keys(tuned_for=usage),
            gates=applied,
            max_bytes=max_bytes,
            reference_bytes=reference.plan.bytes,
            confirmed=outcome.confirmed,
            base=outcome.base,
            frontier=outcome.frontier,
            raised=outcome.raised,
            notes=[*notes, *_notes(task, sampling.seeds, outcome.tries)],
            seconds=time.perf_counter() - start,
            environment=describe_environment(conditions.device) | {"ranks": str(ranks.size)},
            command=command,
            goal=aim,
            speed=outcome.speed,
            **scorer.setups,
        )
        if out is not None:
            pairs = worst_pairs(task, outcome.run, unseen[outcome.tries - 1])
            if ranks.is_first:
                output.publish(tuning, pairs, out)
        return ranks.from_first(tuning)


def _checked_goal(goal: str, base: Recipe | None, gates: Gates, max_bytes: int | None, compile: bool) -> Goal:
    word, flags = Goal.parse(goal), ", ".join(metric.flag for metric in METRICS if metric.has_gate)
    if word == Goal.SPEED and not gates.limits:
        raise DqcError(f"There is no budget to stay within. Pass one of {flags}.")
    if not gates.limits and max_bytes is None:
        raise DqcError(f"There is no budget to tune for. Pass {flags} or --max-size.")
    if word == Goal.SIZE and base is None:
        raise DqcError("Tuning for size starts from a method. Pass either -m METHOD or --recipe FILE.")
    if word == Goal.SIZE and compile:
        raise DqcError("Tuning for size times nothing, so it compiles nothing. Remove --compile, or add --goal speed.")
    return word


def _calibrates(recipe: Recipe) -> bool:
    recipes = (recipe, *recipe.components.values())
    specs = (setting.spec for own in recipes for setting in (own, *own.overrides.values()))
    return any(spec.is_calibrated for spec in specs if spec)


def _sampled_alike(recipe: Recipe, samples: Sequence[Sample], sampling: SamplingOptions) -> Recipe:
    """The recipe must say how it was calibrated, or `dqc quantize` would not make what was scored."""
    if recipe.calibration != Calibration() or not _calibrates(recipe):
        return recipe
    prompts = tuple(dict.fromkeys(str(sample.prompt) for sample in samples))[:MOST_CALIBRATION_PROMPTS]
    plain = json.loads(json.dumps(dict(sampling.arguments or {}), default=str))
    seeds = -(-8 // len(prompts)) if 0 < len(prompts) < 8 else None
    calibration = Calibration(
        prompts=prompts or None, seeds=seeds, steps=sampling.steps, scheduler=sampling.scheduler, arguments=plain
    )
    return recipe.model_copy(update={"calibration": calibration})


def _notes(task: Task, seeds: int | None, tries: int) -> Iterator[str]:
    conditions = task.reference.conditions
    if task.reference.model.describe().each_dtype(None) != (conditions.dtype, conditions.other_dtypes):
        yield f"The scores and sizes hold for --dtype {conditions.dtypes_text}. Pass that to quantize or load too."
    first, other = task.searched[0], task.unseen[0][0]
    if first.prompt is not None:
        if (first.prompt, first.arguments_key) == (other.prompt, other.arguments_key):
            yield "With one prompt, only the seeds of the confirmation were new. Give more prompts."
        if any(sample.seed >= (seeds or 1) for sample in task.reference.conditions.sampling.samples):
            yield "The prompts' own seeds were not used: tuning draws new ones, so that yours stay unseen for compare."
    if len(task.unseen[0]) < 6:
        yield f"The confirmation has only {len(task.unseen[0])} samples, so its score is rough. Add prompts or --seeds."
    if tries > 1:
        yield f"The first {tries - 1} of {tries} recipes failed their confirmation; each was confirmed on new seeds."
