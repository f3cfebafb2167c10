"""Options that are declared once, and appear as flat keywords in Python and as flags on the command line."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import field, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

Result = TypeVar("Result")


class Flag(NamedTuple):
    # What the command line reads, which may be less than Python takes.
    type: Any
    help: str
    metavar: str | None = None
    # Where it is not the keyword's.
    name: str | None = None


class Keyword(NamedTuple):
    name: str
    annotation: Any
    default: Any
    # None: it is for Python only.
    flag: Flag | None


def option(default: Any, *flag: Any) -> Any:
    """A field of `Options` that has a flag."""
    return field(default=default, metadata={"flag": Flag(*flag)})


class Options:
    """The base of a dataclass whose fields belong together. `dict` gives them as keywords."""

    # Their heading in a command's help.
    heading: ClassVar[str]

    @classmethod
    def keywords(cls) -> list[Keyword]:
        return [Keyword(f.name, f.type, f.default, f.metadata.get("flag")) for f in fields(cls)]  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())


def with_flat_keywords(function: Callable[..., Result]) -> Callable[..., Result]:
    """Callers see each parameter that takes `Options` as the keywords of that class."""
    annotations = inspect.get_annotations(function, eval_str=True)
    groups = {name: kind for name, kind in annotations.items() if Options in getattr(kind, "__mro__", ())}

    @functools.wraps(function)
    def call(*arguments: Any, **given: Any) -> Result:
        objects = {
            name: group(**{keyword.name: given.pop(keyword.name, keyword.default) for keyword in group.keywords()})
            for name, group in groups.items()
        }
        return function(*arguments, **given, **objects)

    keywords = [keyword for group in groups.values() for keyword in group.keywords()]
    signature = inspect.signature(function)
    kept = [parameter for parameter in signature.parameters.values() if parameter.name not in groups]
    call.__signature__ = signature.replace(parameters=[*kept, *map(parameter_of, keywords)])  # type: ignore[attr-defined]
    return call


def parameter_of(keyword: Keyword) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(keyword.name, kind, default=keyword.default, annotation=keyword.annotation)
