"""What a variable may hold while a model's code is read without inputs.

That is an `Unknown`, a `Tracked` tensor, a tuple of values, or else the real object, such as a module or a setting.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


class Unknown:
    """It depends on the inputs."""


class Tracked:
    """A tensor of which something is known."""


UNKNOWN = Unknown()
Value = Any
Variables = dict[str, Value]


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple | list | set):
        for item in value:
            yield from leaves(item)
    elif type(value) is dict:
        yield from leaves(tuple(value.values()))
    else:
        yield value


def is_known(value: Value) -> bool:
    return not any(isinstance(leaf, Unknown | Tracked) for leaf in leaves(value))


def is_changeable(value: Value) -> bool:
    """Whether an object that the model holds may be another by the time that it runs."""
    return isinstance(value, Tensor) or type(value) in (list, dict, set)


def is_same(first: Value, second: Value) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return first is second or (isinstance(first, Tracked | int | float | str) and first == second)


def truth(value: Value) -> bool | None:
    """None: it may be either."""
    return None if isinstance(value, Unknown | Tracked) else bool(value)
