"""`--goal size`: the smallest recipe that meets the gates, or the most faithful one within a size."""

from __future__ import annotations

from collections.abc import Sequence

from dqc.generation.sampling import Sample
from dqc.io.sizes import format_bytes
from dqc.planning.recipe import Recipe
from dqc.tools.report.schema import Gates
from dqc.tools.tune.ranking import candidate_run
from dqc.tools.tune.schema import Point
from dqc.tools.tune.search import Search
from dqc.tools.tune.task import MARGINS, Outcome, Task, changed_layers


def tune_for_size(task: Task, base: Recipe) -> Outcome:
    search = task.ranked(base)
    length, confirmed, tries = _find(search, task.unseen)
    failures, notes = [], []
    if task.max_bytes is not None and confirmed.weight_bytes > task.max_bytes:
        least = "the smallest recipe" if search.changes(0) else "the base recipe"
        failures.append(f"even {least} takes {format_bytes(confirmed.weight_bytes)}")
    if slowed := sum(change.drops_activations for change in search.changes(length)):
        notes.append(
            f"{slowed} layers became weight-only. That costs no bytes, but speed on cards with the format built in."
        )
    return Outcome(
        recipe=search.recipe(length),
        run=candidate_run(task.judge.reference, search.recipe(length), "tuned"),
        tries=tries,
        confirmed=confirmed,
        base=search.score_base(task.unseen[tries - 1]),
        frontier=[search.point(scored) for scored in sorted(search.scored)],
        raised=changed_layers(search, length),
        failures=failures,
        notes=notes,
    )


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
