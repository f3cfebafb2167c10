"""A row for each layer: its method, its kernel, its bytes, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from dqc.models.components import Kind, qualified
from dqc.models.roles import Role
from dqc.quant_methods import QuantSpec

FOLDED = "folded"


@dataclass(frozen=True)
class LayerPlan:
    component: str
    name: str
    shape: tuple[int, ...]
    # None: the layer stays as it is.
    spec: QuantSpec | None
    kernel: str
    # The weight with its scales, before and after. Biases count toward the component.
    source_bytes: int
    bytes: int
    why: str
    role: Role = Role.LINEAR
    # Whether the kernel dequantizes before it multiplies, which saves memory but not time.
    emulated: bool = False
    # The mode of a row whose role is attention.
    attention: str = "none"
    # The kernel's time over the unquantized layer's, on the device that it was chosen for. None: it was not timed.
    relative_time: float | None = field(default=None, compare=False)
    # Of a modulation layer that is folded, which has no spec.
    folded_rank: int | None = None

    @property
    def method(self) -> str:
        if self.folded_rank:
            return FOLDED
        return self.spec.method if self.spec else self.attention

    @property
    def label(self) -> str:
        if self.attention != "none":
            return f"{self.attention} attention"
        return self.spec.label if self.spec else self.method

    @property
    def full_name(self) -> str:
        return qualified(self.component, self.name)


@dataclass(frozen=True)
class ComponentSize:
    name: str
    source_bytes: int
    bytes: int
    kind: Kind


@dataclass(frozen=True)
class Plan:
    """Iterate over it for its rows."""

    rows: tuple[LayerPlan, ...]
    components: tuple[ComponentSize, ...]
    notes: tuple[str, ...] = ()
    # Speed-up -> component -> what it does there.
    speedups: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)

    def __iter__(self) -> Iterator[LayerPlan]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source_bytes(self) -> int:
        return sum(component.source_bytes for component in self.components)

    @property
    def bytes(self) -> int:
        return sum(component.bytes for component in self.components)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {component.name: component.kind for component in self.components}

    @property
    def step_cache(self) -> dict[str, float | tuple[int, ...]]:
        """Component -> the share of the steps that it computes, or those steps."""
        return self.speedups["step_cache"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "source_bytes": self.source_bytes,
            "bytes": self.bytes,
            "components": [asdict(component) for component in self.components],
            "notes": list(self.notes),
            **self.speedups,
            "layers": [{"method": row.method, **asdict(row)} for row in self.rows],
        }
