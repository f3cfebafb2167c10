"""Give each layer its precision levels, with the bytes and the sensitivity of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dqc.checkpoint.foreign.omni_names import fused_name
from dqc.generation.sampling import Sample
from dqc.loading.load_plan import LoadPlan
from dqc.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe, Setting
from dqc.tools.compare.live import LiveCandidate
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.ranks import Ranks
from dqc.tools.tune import levels, sensitivity, text_encoders
from dqc.tools.tune.levels import UNQUANTIZED, PrecisionLevel
from dqc.tools.tune.patterns import exact_pattern, with_components, with_overrides

# Full name -> setting, or None for that of the base recipe.
Settings = dict[str, Setting | None]


@dataclass(frozen=True)
class Ranking:
    reference: ModelRun
    base: Recipe
    base_run: ModelRun
    ranks: Ranks
    samples: Sequence[Sample]

    def levels(self, fused: bool) -> list[list[PrecisionLevel]]:
        """For each group of layers that moves as one. The level of the base recipe comes first."""
        return [*self._of_denoisers(fused), *self._of_text_encoders()]

    def _of_denoisers(self, fused: bool) -> Iterator[list[PrecisionLevel]]:
        rows = {row.full_name: row for row in levels.tunable_rows(self.base_run.plan, self.base)}
        options = {name: levels.options_for(row, self.base) for name, row in rows.items()}

        probes = _batches({name: (own for o in options[name] for own in o.terms) for name in rows})
        results = self._probe(sensitivity.LayerProbe, map(self._overridden, probes))
        measured = {
            (n, own): found[n] for batch, found in zip(probes, results, strict=True) for n, own in batch.items()
        }

        planned: dict[tuple[str, Setting | None], LayerPlan] = {(name, None): row for name, row in rows.items()}
        planned |= {(name, UNQUANTIZED): _unquantized(row) for name, row in rows.items()}
        for batch in _batches({n: (o.setting for o in options[n] if (n, o.setting) not in planned) for n in rows}):
            plan = uncalibrated_plan(self.reference, self._overridden(batch))
            planned |= {(row.full_name, batch[row.full_name]): row for row in plan if row.full_name in batch}

        groups: dict[str, list[str]] = {}
        for name in rows:
            groups.setdefault(fused_name(name) if fused else name, []).append(name)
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
        names = text_encoders.tunable(self.reference.plan, self.base)
        untouched = Recipe(method="none", ignore=self.base.ignore)

        def rows_under(name: str, setting: Setting) -> tuple[LayerPlan, ...]:
            return tuple(
                row
                for row in uncalibrated_plan(self.reference, with_components(untouched, {name: setting}))
                if row.spec
            )

        recipes = [with_components(untouched, {name: text_encoders.PROBED}) for name in names]
        for name, found in zip(names, self._probe(text_encoders.TextEncoderProbe, recipes), strict=True):
            original = tuple(map(_unquantized, rows_under(name, text_encoders.PROBED)))
            yield [
                PrecisionLevel(
                    own,
                    rows_under(name, own) if own else original,
                    found[name] * sum(terms.values()),
                    is_in_denoiser=False,
                )
                for own, terms in text_encoders.options()
            ]

    def _probe(self, kind: type[sensitivity.Probe], recipes: Iterable[Recipe]) -> list[Counter[str]]:
        """For each recipe, the sensitivities that all ranks found."""
        runs = [candidate_run(self.reference, recipe, "a precision level") for recipe in recipes]
        probed = self.samples[: sensitivity.MOST_SAMPLES]
        shares = self.ranks.everyones(kind(self.reference, runs).run(self.ranks.share(probed), len(probed)))
        return [sum(map(Counter, own), Counter()) for own in zip(*shares, strict=True)]

    def _overridden(self, settings: Settings) -> Recipe:
        return with_overrides(self.base, {exact_pattern(name): own for name, own in settings.items() if own})


def uncalibrated_plan(reference: ModelRun, recipe: Recipe) -> Plan:
    """Its bytes are the most that the layers can take. Only a live pipeline has to be quantized for it."""
    candidate = reference.candidate.with_recipe("planned", recipe)
    if isinstance(candidate, LiveCandidate):
        return candidate.plan(reference.conditions)
    return LoadPlan.of(candidate.source, recipe, reference.conditions.dtypes).plan


def candidate_run(reference: ModelRun, recipe: Recipe, name: str) -> ModelRun:
    candidate = reference.candidate.with_recipe(name, recipe)
    return ModelRun(candidate, reference.conditions, reference.folder, reference)


def _batches(settings: Mapping[str, Iterable[Setting | None]]) -> list[Settings]:
    """As few recipes as give every layer each of its settings."""
    distinct = {name: list(dict.fromkeys(own)) for name, own in settings.items()}
    count = max(map(len, distinct.values()))
    return [{name: own[place] for name, own in distinct.items() if place < len(own)} for place in range(count)]


def _unquantized(row: LayerPlan) -> LayerPlan:
    return replace(row, spec=None, bytes=row.source_bytes)
