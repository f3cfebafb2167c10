"""What no server can do with a recipe, since it loads each model by itself and fuses some of their layers."""

from __future__ import annotations

from collections.abc import Sequence

from dqc.errors import DqcError
from dqc.planning.recipe import Recipe
from dqc.quant_methods import QuantSpec


def require_servable(recipe: Recipe) -> None:
    cure = "Run `dqc quantize` with this recipe, and serve its checkpoint."
    specs = [setting.spec for setting in (recipe, *recipe.overrides.values())]
    if any(spec.is_calibrated for spec in specs if spec):
        raise DqcError(f"A server cannot calibrate. {cure}")
    if recipe.components:
        raise DqcError(f"A server cannot apply `components`. {cure}")


def require_alike(fused_name: str, names: Sequence[str], specs: Sequence[QuantSpec | None]) -> None:
    """The parts of a fused layer may differ only in what calibration added."""
    if len({spec and spec.uncalibrated() for spec in specs}) > 1:
        parts = (f"{name} is {spec.label if spec else 'unquantized'}" for name, spec in zip(names, specs, strict=True))
        raise DqcError(
            f"{', '.join(parts)}, but the server fuses them into {fused_name}. Treat them alike; "
            "`dqc tune --fused` finds a recipe that does."
        )
