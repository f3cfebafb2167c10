"""The rungs that each layer can be raised to, and the order in which raising pays best."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dqc.planning import structure
from dqc.planning.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe, Setting

# Unquantized activations cost time, not bytes. They are priced at this many bytes a weight, so they are not free.
WEIGHT_ONLY_PRICE = 1 / 32


@dataclass(frozen=True)
class PrecisionLevel:
    # None: as the base recipe has it.
    setting: Setting | None
    # One layer, or those that a server fuses and so needs alike.
    rows: tuple[LayerPlan, ...]
    # The expected squared error that they alone cause in the denoiser's output, relative to that output.
    effect: float

    @property
    def price(self) -> float:
        slow = (row for row in self.rows if row.spec is None or row.spec.activations is None)
        return self.bytes + WEIGHT_ONLY_PRICE * sum(math.prod(row.shape) for row in slow)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)


@dataclass(frozen=True)
class Move:
    lower: PrecisionLevel
    higher: PrecisionLevel

    @property
    def layer(self) -> str:
        return self.lower.rows[0].full_name

    @property
    def bytes(self) -> int:
        return self.higher.bytes - self.lower.bytes

    @property
    def worth(self) -> float:
        return (self.lower.effect - self.higher.effect) / max(self.higher.price - self.lower.price, 1)


def tunable_rows(plan: Plan, recipe: Recipe) -> list[LayerPlan]:
    """A component with a recipe of its own keeps it."""
    return [r for r in plan if r.spec and structure.is_denoiser(r.component) and r.component not in recipe.components]


def settings_above(row: LayerPlan, base: Recipe) -> list[Setting | None]:
    """Weight-only, 8 bits, 8 bits weight-only, and untouched, with None for a rung that this layer has no use for.

    Of the 8-bit methods, INT8 is the closest by far.
    """
    assert row.spec is not None
    is_4_bit, has_activations = row.spec.weights.bits < 8, row.spec.activations is not None
    options = base.to_dict() if row.method == base.method else {"method": row.method}
    kept = {key: value for key, value in options.items() if key in Setting.model_fields and key != "static_activations"}
    return [
        Setting.model_validate(kept | {"activations": "none"}) if has_activations else None,
        Setting(method="int8") if is_4_bit else None,
        Setting(method="int8", activations="none") if is_4_bit and has_activations else None,
        Setting(method="none"),
    ]


def best_moves(ladders: Mapping[str, Sequence[PrecisionLevel]], room: float) -> list[Move]:
    """The best value first, adding at most `room` bytes. One layer always stays quantized."""
    moves = sorted((move for rungs in ladders.values() for move in _hull(rungs)), key=lambda move: -move.worth)
    path: list[Move] = []
    stuck: set[str] = set()
    for move in moves[:-1]:
        # Once the room has run out, only fill it: do not give up the speed of every layer for nothing.
        if move.layer in stuck or move.bytes > room or (stuck and move.bytes <= 0):
            stuck.add(move.layer)
        else:
            path.append(move)
            room -= move.bytes
    return path


def _hull(rungs: Sequence[PrecisionLevel]) -> Iterator[Move]:
    """Skip a rung wherever a higher one is better value. Each move is then worth less than the one before."""
    place = 0
    while place < len(rungs) - 1:
        moves = {higher: Move(rungs[place], rungs[higher]) for higher in range(place + 1, len(rungs))}
        place = max(reversed(moves), key=lambda higher: moves[higher].worth)
        yield moves[place]
