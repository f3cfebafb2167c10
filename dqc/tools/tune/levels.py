"""The precision levels that each layer can take, and the order in which promoting layers pays best."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dqc.models.components import Kind, named
from dqc.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe, Setting
from dqc.quant_methods import METHODS

# Unquantized activations cost time, not bytes. They are priced at this many bytes a weight, so they are not free.
WEIGHT_ONLY_PRICE = 1 / 32
# Method -> the error that it leaves in rotated weights, as a share of their energy. Each bit quarters it.
WEIGHT_NOISE = {name: 1.25 / 4**scheme.bits for name, scheme in METHODS.items() if scheme.trellis} | {"int8": 6e-5}
INT8, UNQUANTIZED = Setting(method="int8"), Setting(method="none")
# An encoder runs once for each picture, so its activations stay unquantized.
PROBED_ENCODER = Setting(method="w4a8", activations="none")


class Option(NamedTuple):
    # None: as the base recipe has it.
    setting: Setting | None
    # Its sensitivity is that of these settings, which are measured, times these factors.
    terms: Mapping[Setting | None, float]


@dataclass(frozen=True)
class PrecisionLevel:
    # None: as the base recipe has it.
    setting: Setting | None
    # One layer, or those that a server fuses and so needs alike, or all of a text encoder.
    rows: tuple[LayerPlan, ...]
    # The expected squared error that they alone cause in the denoiser's output, relative to that output.
    sensitivity: float
    # A text encoder's layers run once a picture, and a denoiser's on every step.
    is_in_denoiser: bool = True

    @property
    def price(self) -> float:
        at_every_step = self.rows if self.is_in_denoiser else ()
        slow = (row for row in at_every_step if row.spec is None or row.spec.activations is None)
        return self.bytes + WEIGHT_ONLY_PRICE * sum(math.prod(row.shape) for row in slow)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)


@dataclass(frozen=True)
class Move:
    before: PrecisionLevel
    after: PrecisionLevel

    @property
    def layer(self) -> str:
        return self.before.rows[0].full_name

    @property
    def name(self) -> str:
        first = self.before.rows[0]
        return ", ".join(r.full_name for r in self.before.rows) if self.before.is_in_denoiser else first.component

    @property
    def drops_activations(self) -> bool:
        """Whether layers that had a quantized matmul become weight-only."""
        before, after = self.before.rows[0].spec, self.after.rows[0].spec
        return bool(before and before.activations and after and not after.activations)

    @property
    def bytes(self) -> int:
        return self.after.bytes - self.before.bytes

    @property
    def worth(self) -> float:
        return (self.before.sensitivity - self.after.sensitivity) / max(self.after.price - self.before.price, 1)


def tunable_rows(plan: Plan, recipe: Recipe) -> list[LayerPlan]:
    """A component with a recipe of its own keeps it."""
    tunable = set(named(plan.kinds, Kind.DENOISER)) - recipe.components.keys()
    return [row for row in plan if row.spec and row.component in tunable]


def options_for(row: LayerPlan, base: Recipe) -> list[Option]:
    """The base recipe's own setting comes first. Of the 8-bit methods only INT8 is offered, as the closest by far."""
    assert row.spec is not None
    has_activations, follows_base = row.spec.activations is not None, row.method == base.method
    keys: dict[str, Any] = base.to_dict() if follows_base else {"method": row.method}
    own = Setting(**{key: keys[key] for key in keys.keys() & Setting.model_fields.keys() - {"static_activations"}})
    if row.spec.weights.trellis:
        return [*_trellis_options(own, has_activations, may_demote=follows_base), Option(UNQUANTIZED, {})]
    settings = [None, weight_only(own)] if has_activations else [None]
    if row.spec.weights.bits < 8:
        settings += [INT8, weight_only(INT8)] if has_activations else [INT8]
    return [*(Option(setting, {setting: 1}) for setting in settings), Option(UNQUANTIZED, {})]


def _trellis_options(own: Setting, has_activations: bool, may_demote: bool) -> Iterator[Option]:
    """The weights' error is white noise, so one weight-only probe tells it at every width."""
    probe, noise = weight_only(own) if has_activations else None, WEIGHT_NOISE[own.method]
    others = (name for name in WEIGHT_NOISE if WEIGHT_NOISE[name] < noise or (may_demote and name != own.method))
    for method in (own.method, *others):
        setting = INT8 if method == INT8.method else own.model_copy(update={"method": method})
        chosen, share = None if method == own.method else setting, WEIGHT_NOISE[method] / noise
        if has_activations:
            # INT8 measures the activations' error, with that of INT8 weights in it.
            yield Option(chosen, {probe: share - WEIGHT_NOISE[INT8.method] / noise, INT8: 1})
        yield Option(weight_only(setting) if has_activations else chosen, {probe: share})


def tunable_encoders(reference: Plan, base: Recipe) -> list[str]:
    """A trellis-coded method chooses for whole text encoders too, but for those with a recipe or quantized already."""
    if base.spec is None or base.spec.weights.trellis is None:
        return []
    settled = {*base.components, *(row.component for row in reference if row.spec)}
    return [name for name in named(reference.kinds, Kind.TEXT_ENCODER) if name not in settled]


def encoder_options() -> list[Option]:
    probed = WEIGHT_NOISE[PROBED_ENCODER.method]
    shares = {weight_only(Setting(method=name)): noise / probed for name, noise in WEIGHT_NOISE.items()}
    return [Option(None, {}), *(Option(setting, {PROBED_ENCODER: share}) for setting, share in shares.items())]


def weight_only(setting: Setting) -> Setting:
    return setting.model_copy(update={"activations": "none"})


def best_moves(levels: Mapping[str, Sequence[PrecisionLevel]], room: float) -> list[Move]:
    """From each layer's cheapest level, the best value first, adding at most `room` bytes. One stays quantized."""
    moves = sorted((move for own in levels.values() for move in _hull(own)), key=lambda move: -move.worth)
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


def _hull(levels: Sequence[PrecisionLevel]) -> Iterator[Move]:
    """Skip a level wherever a dearer one is better value. Each move is then worth less than the one before."""
    place = 0
    while place < len(levels) - 1:
        moves = {higher: Move(levels[place], levels[higher]) for higher in range(place + 1, len(levels))}
        place = max(reversed(moves), key=lambda higher: moves[higher].worth)
        yield moves[place]
