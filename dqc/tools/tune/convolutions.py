"""What `--goal speed` tries on a denoiser's convolutions: W8A8, which no method gives them by default."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dqc.models.components import Kind, named
from dqc.models.patterns import Patterns
from dqc.models.roles import Role
from dqc.plan import Plan
from dqc.planning.recipe import Recipe, Setting
from dqc.tools.tune.levels import tunable_rows
from dqc.tools.tune.patterns import short_overrides, with_overrides
from dqc.tools.tune.ranking import probe
from dqc.tools.tune.sensitivity import LayerProbe
from dqc.tools.tune.task import Task

W8A8 = Setting(method="int8", activations="int8")
LABEL = "W8A8 convolutions"
# Of the denoisers' weights. A transformer's patch embedder is far below it.
LEAST_SHARE = 0.05


@dataclass(frozen=True)
class Convolutions:
    task: Task
    plan: Plan
    # The full names of those that can be W8A8.
    names: list[str]

    @classmethod
    def of(cls, task: Task, base: Recipe | None) -> Convolutions | None:
        """Those that `int8` would quantize. What `base` says of the method, the activations or a layer holds."""
        base, reference = base or Recipe(method="int8"), task.reference
        if base.method != W8A8.method or base.activations == "none" or not _are_worth_trying(reference.plan):
            return None
        plan, overridden = reference.draft_plan(base), Patterns(base.overrides)
        rows = (row for row in tunable_rows(plan, base) if row.role is Role.CONVOLUTION)
        names = [row.full_name for row in rows if not overridden.matching(row.component, row.name)]
        trial = reference.draft_plan(cls(task, plan, names).added_to(base, names))
        able = {row.full_name for row in trial if row.spec and row.spec.activations}
        names = [name for name in names if name in able]
        return cls(task, plan, names) if names else None

    def added_to(self, recipe: Recipe, names: list[str]) -> Recipe:
        return with_overrides(recipe, short_overrides(self.plan, dict.fromkeys(names, W8A8)))

    def free_in(self, recipe: Recipe) -> list[str]:
        """A layer that was promoted stays so."""
        promoted = Patterns(recipe.overrides)
        taken = {row.full_name for row in self.plan if promoted.matching(row.component, row.name)}
        return [name for name in self.names if name not in taken]

    @cached_property
    def sensitivities(self) -> dict[str, float]:
        """It takes a backward pass."""
        (found,) = probe(self.task, LayerProbe, [self.added_to(Recipe(method="none"), self.names)])
        return {name: found[name] for name in self.names}


def _are_worth_trying(plan: Plan) -> bool:
    denoisers = named(plan.kinds, Kind.DENOISER)
    rows = [row for row in plan if row.component in denoisers]
    in_convolutions = sum(row.source_bytes for row in rows if row.role is Role.CONVOLUTION)
    is_quantized = any(row.spec for row in rows)
    return not is_quantized and in_convolutions > LEAST_SHARE * sum(row.source_bytes for row in rows)
