"""A recipe, as it is typed into a node."""

from __future__ import annotations

from collections.abc import Mapping

from dqc.errors import DqcError
from dqc.io.documents import MAX_BYTES, parse_yaml
from dqc.planning.recipe import Recipe
from dqc.speedups import EXAMPLE


def typed_recipe(text: str, method: str = "none") -> Recipe:
    """`text` is what a recipe's file holds, and `method` what the node's list says. Either may name the method."""
    if len(text) > MAX_BYTES:
        raise DqcError(f"The recipe is longer than {MAX_BYTES:,} characters. Is it the right text?")
    try:
        keys = parse_yaml(text)
    except (ValueError, OverflowError, RecursionError) as error:
        raise DqcError(f"The recipe cannot be read: {error}") from error
    if not isinstance(keys, Mapping | None):
        raise DqcError(f"The recipe should hold keys and values, such as '{EXAMPLE}'. Paste a file's text here.")
    given = {key: value for key, value in (keys or {}).items() if value is not None}
    names_method = any(str(key).strip().lower() == "method" for key in given)
    recipe = Recipe.of(given if names_method else given | {"method": method})
    if method not in ("none", recipe.method):
        raise DqcError(
            f"The method is {method}, but the recipe says {recipe.method}. Choose none, or remove that line."
        )
    return recipe
