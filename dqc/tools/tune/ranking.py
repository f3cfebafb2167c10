"""Give each layer its precision levels, with the bytes and the sensitivity of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from dqc.checkpoint.foreign.omni_names import fused_name
from dqc.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe, Setting
from dqc.tools.tune import levels, sensitivity
from dqc.tools.tune.levels import PROBED_ENCODER, UNQUANTIZED, PrecisionLevel
from dqc.tools.tune.patterns import exact_pattern, with_components, with_overrides
from dqc.tools.tune.task import Task

# Full name -> setting, or None for that of the base recipe.
Settings = dict[str, Setting | None]


@dataclass(frozen=True)
class Ranking:
    task: Task
    base: Recipe
    base_plan: Plan

    def levels(self) -> list[list[PrecisionLevel]]:
        """For each group of layers that moves as one. The level of the base recipe comes first."""
        return [*self._of_denoisers(), *self._of_text_encoders()]

    def _of_denoisers(self) -> Iterator[list[PrecisionLevel]]:
        rows = {row.full_name: row for row in levels.tunable_rows(self.base_plan, self.base)}
        options = {name: levels.options_for(row, self.base) for name, row in rows.items()}

        probes = _batches({name: (own for o in options[name] for own in o.terms) for name in rows})
        results = probe(self.task, sensitivity.LayerProbe, map(self._overridden, probes))
        measured = {
            (n, own): found[n] for batch, found in zip(probes, results, strict=True) for n, own in batch.items()
        }

        planned: dict[tuple[str, Setting | None], LayerPlan] = {(name, None): row for name, row in rows.items()}
        planned |= {(name, UNQUANTIZED): _unquantized(row) for name, row in rows.items()}
        for batch in _batches({n: (o.setting for o in options[n] if (n, o.setting) not in planned) for n in rows}):
            plan = self.task.reference.draft_plan(self._overridden(batch))
            planned |= {(row.full_name, batch[row.full_name]): row for row in plan if row.full_name in batch}

        # A denoiser that these samples never call, such as another workflow's, keeps the base recipe's level.
        called = {row.component for name, row in rows.items() if any(name in found for found in results)}
        groups: dict[str, list[str]] = {}
        for name in (name for name, row in rows.items() if row.component in called):
            groups.setdefault(fused_name(name) if self.task.fused else name, []).append(name)
        for names in groups.values():
            yield [
                PrecisionLevel(
                    setting,
                    tuple(planned[name, setting] for name in names),
                    sum(measured[name, own] * factor for own, factor in terms.items() for name in names),
                )
                for setting, terms in options[names[0]]
                if all((name, setting) in planned for name in names)
                if all((name, own) in measured for name in names for own in terms)
            ]

    def _of_text_encoders(self) -> Iterator[list[PrecisionLevel]]:
        names = levels.tunable_encoders(self.task.reference.plan, self.base)
        untouched = Recipe(method="none", ignore=self.base.ignore)

        def rows_under(name: str, setting: Setting) -> tuple[LayerPlan, ...]:
            plan = self.task.reference.draft_plan(with_components(untouched, {name: setting}))
            return tuple(row for row in plan if row.spec)

        recipes = [with_components(untouched, {name: PROBED_ENCODER}) for name in names]
        for name, found in zip(names, probe(self.task, sensitivity.TextEncoderProbe, recipes), strict=True):
            original = tuple(map(_unquantized, rows_under(name, PROBED_ENCODER)))
            yield [
                PrecisionLevel(
                    own,
                    rows_under(name, own) if own else original,
                    found[name] * sum(terms.values()),
                    is_in_denoiser=False,
                )
                for own, terms in levels.encoder_options()
            ]

    def _overridden(self, settings: Settings) -> Recipe:
        return with_overrides(self.base, {exact_pattern(name): own for name, own in settings.items() if own})


def probe(task: Task, kind: type[sensitivity.Probe], recipes: Iterable[Recipe]) -> list[Counter[str]]:
    """For each recipe, the sensitivities that all ranks found."""
    runs = [task.reference.prepare_recipe(recipe, "a precision level") for recipe in recipes]
    probed = task.searched[: sensitivity.MOST_SAMPLES]
    shares = task.ranks.everyones(kind(task.reference, runs).run(task.ranks.share(probed), len(probed)))
    return [sum(map(Counter, found), Counter()) for found in zip(*shares, strict=True)]


def _batches(settings: Mapping[str, Iterable[Setting | None]]) -> list[Settings]:
    """As few recipes as give every layer each of its settings."""
    distinct = {name: list(dict.fromkeys(own)) for name, own in settings.items()}
    count = max(map(len, distinct.values()))
    return [{name: own[place] for name, own in distinct.items() if place < len(own)} for place in range(count)]


def _unquantized(row: LayerPlan) -> LayerPlan:
    return replace(row, spec=None, bytes=row.source_bytes)
