"""Parse the YAML and JSON that people type, with limits, and with errors that say what to change."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from dqc.errors import DqcError
from dqc.io.text import read_text

MAX_BYTES = 256_000
MAX_DEPTH = 16
MAX_VALUES = 50_000


def read_document(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    try:
        return _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except (ValueError, OverflowError) as error:
        raise DqcError(f"{path}: {error}") from error
    except RecursionError as error:
        raise DqcError(f"{path} nests more than {MAX_DEPTH} levels deep. Is it the right file?") from error


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_unique([key for key, _ in pairs])
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error


def _parse_yaml(text: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise RecursionError
        _check_nodes(yaml.compose(text, yaml.SafeLoader))
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = text.split("\n")[min(number, text.count("\n"))]
        advice = ""
        if "\t" in line:
            advice = " YAML takes spaces, not tabs."
        elif "*" in line:
            advice = ' Put a pattern that starts with * in quotes: "*.attn.*".'
        raise ValueError(f"line {number + 1} is not valid YAML: {error.problem}.{advice}") from error
    except (
        yaml.YAMLError,
        AttributeError,
        KeyError,
        IndexError,
    ) as error:  # A tag that misfits its value raises these.
        raise ValueError(f"this is not valid YAML: {error}") from error


def _check_nodes(root: yaml.Node | None) -> None:
    """Walk the document as its aliases expand, which a few lines can make endless."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            _require_unique([key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            pending += [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        if len(pending) > MAX_VALUES:
            break
    raise ValueError(f"it expands to more than {MAX_VALUES} values. Use patterns, and fewer aliases.")


def _require_unique(keys: list[str]) -> None:
    seen: set[str] = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice. Merge the two entries.")
        seen.add(key)
