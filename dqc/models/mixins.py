"""Classes that join one of dqc's with one of a model's own, so that the model's `isinstance` tests still hold."""

from __future__ import annotations

from functools import cache
from typing import Any


def joined(name: str, *bases: type) -> Any:
    """Its instances can be copied and pickled, although no module holds the class."""
    return _joined(name, bases)


@cache
def _joined(name: str, bases: tuple[type, ...]) -> Any:
    def reduce(instance: Any, protocol: int) -> Any:
        return _blank, (name, bases), instance.__getstate__()

    return type(name, bases, {"__reduce_ex__": reduce, "__module__": __name__})


def original_class(kind: type) -> type:
    """The model's own class, beneath whatever dqc has joined to it or put in its place."""
    return next(base for base in kind.__mro__ if not base.__module__.startswith("dqc."))


def _blank(name: str, bases: tuple[type, ...]) -> Any:
    return object.__new__(_joined(name, bases))
