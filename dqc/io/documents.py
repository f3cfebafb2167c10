"""The YAML and JSON that people type. They are parsed with limits, and with errors that say what to change."""

from __future__ import annotations

import io
import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.io.text import read_text

MAX_BYTES = 256_000
MAX_DEPTH = 16
MAX_VALUES = 50_000
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DIGITS = 100


def read_document(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    try:
        return _parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    except (ValueError, OverflowError) as error:
        raise DqcError(f"{path}: {error}") from error
    except RecursionError as error:
        raise DqcError(f"{path} nests more than {MAX_DEPTH} levels deep. Is it the right file?") from error


def typed_value(text: str) -> Any:
    """What follows NAME= in a flag: JSON where it is JSON, also in Python's words, and otherwise text."""
    word = text.strip().lower()
    try:
        return json.loads(word.replace("none", "null") if word in ("true", "false", "none") else text)
    except (ValueError, RecursionError):
        return text


def yaml_text(value: Any) -> str:
    """As `read_document` reads it back."""
    from ruamel.yaml import YAML

    writer, text = YAML(), io.StringIO()
    writer.version, writer.width = (1, 1), MAX_BYTES
    writer.dump(value, text)
    return text.getvalue().partition("---")[2].lstrip()  # Without the line that names the version.


def on_one_line(mapping: dict[str, Any]) -> Any:
    """The mapping, marked for `yaml_text`."""
    from ruamel.yaml import CommentedMap

    marked = CommentedMap(mapping)
    marked.fa.set_flow_style()
    return marked


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {twice[0]!r} appears twice. Merge the two entries.")
        return dict(pairs)

    try:
        return _bounded(json.loads(text, object_pairs_hook=unique))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error


def parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, YAMLError
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
    from ruamel.yaml.error import MarkedYAMLError

    class BoundedConstructor(SafeConstructor):
        def construct_document(self, node: Any) -> Any:
            return super().construct_document(_bounded(node))  # Before merge keys are expanded.

    parser = YAML(typ="safe", pure=True)
    parser.Constructor = BoundedConstructor
    parser.version, parser.max_depth = (1, 1), MAX_DEPTH + 1  # In YAML 1.1, yes and no are true and false.
    try:
        with warnings.catch_warnings(action="ignore"):
            return parser.load(text)
    except MaxDepthExceededError as error:
        raise RecursionError from error
    except DuplicateKeyError as error:
        raise ValueError(f"the key on line {error.problem_mark.line + 1} appears twice. Merge the entries.") from error
    except MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = text.split("\n")[min(number, text.count("\n"))]
        advice = ""
        if "\t" in line:
            advice = " YAML takes spaces, not tabs."
        elif "*" in line:
            advice = ' Put a pattern that starts with * in quotes: "*.attn.*".'
        raise ValueError(f"line {number + 1} is not valid YAML: {error.problem}.{advice}") from error
    except (YAMLError, AttributeError, LookupError, TypeError, AssertionError) as error:  # Misfit tags raise these.
        raise ValueError(f"this is not valid YAML: {error}") from error


def _bounded(document: Any) -> Any:
    """Walk JSON's values, or YAML's nodes as their aliases expand, which a few lines can make endless."""
    waiting, characters = [document], 0
    for item in waiting:
        value = getattr(item, "value", item)
        if isinstance(value, str):
            characters += len(value)
            if len(value) > MAX_DIGITS and str(getattr(item, "tag", "")).endswith((":int", ":float")):
                raise ValueError(f"a number has more than {MAX_DIGITS} digits. Put text in quotes.")
        elif isinstance(value, dict | list):
            for part in value.items() if isinstance(value, dict) else value:
                waiting += part if isinstance(part, tuple) else [part]
        if len(waiting) > MAX_VALUES or characters > MAX_CHARACTERS:
            raise ValueError(
                f"it expands to more than {MAX_VALUES} values or {MAX_CHARACTERS} characters. "
                "Use patterns, and fewer aliases."
            )
    return document
