"""Read prompts from .txt, .csv, .tsv, .json and .jsonl files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.generation.prompt_tables import PROMPT_COLUMNS, RULE, STRONG_NAMES, column_name, read_table
from dqc.io.text import FENCE, StrPath, read_text

logger = logging.getLogger(__name__)

MAX_BYTES = 16_000_000
MAX_PROMPTS = 100_000
MAX_PROMPT_LENGTH = 20_000
MAX_SEED = 2**63 - 1
# Counted before parsing, because each becomes an object that is many times its size.
MAX_MARKS = {"lines": ("\n", 500_000), "brackets": ("[{", 250_000), "separators": (",;\t|", 1_000_000)}
NEGATIVE_COLUMNS = ("negative_prompt", "negative_prompts", "negative")
# image, image_2 and so on give an editing model several pictures.
_PICTURE_COLUMN = re.compile(r"((?:\w+_)?image)s?(?:_?\d+)?")

# A file, one prompt, or a list of prompts, each of which may be a dict like a file's row.
Prompts = StrPath | Sequence[str | Mapping[str, Any]]
# Where it stands, for messages, and a prompt or its columns.
_Row = tuple[str, Any]


@dataclass(frozen=True)
class Prompt:
    text: str
    seed: int | None = None
    # The pipeline's arguments for this prompt alone: a negative prompt, and pictures.
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def as_row(self) -> str | dict[str, Any]:
        extras = {**({} if self.seed is None else {"seed": self.seed}), **self.arguments}
        return {"prompt": self.text, **extras} if extras else self.text


def builtin_prompts() -> list[str]:
    """People, text, texture and scenes in turn, so that any first few are varied."""
    return read_prompts(Path(__file__).with_name("prompts.txt"))


def prompts_of(given: Prompts) -> list[Prompt]:
    """Text that looks like a file's name is one, so that a mistyped name does not become the prompt."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _names_a_file(given)):
        return read_prompt_rows(given)
    if not given:
        raise DqcError("The list of prompts is empty. Give at least one, or none at all for the built-in set.")
    items = [given] if isinstance(given, str | Mapping) else given
    rows = [(f"prompt {n}", item if isinstance(item, Mapping) else str(item)) for n, item in enumerate(items, 1)]
    try:
        return _parsed(rows, Path(), "the prompts")
    except ValueError as error:
        raise DqcError(f"The prompts cannot be used: {error}") from error


def read_prompts(file: StrPath) -> list[str]:
    return [prompt.text for prompt in read_prompt_rows(file)]


def read_prompt_rows(file: StrPath) -> list[Prompt]:
    path = Path(file).expanduser()
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise DqcError(f"{path} is not a kind of prompt file that dqc reads. Save it as {', '.join(READERS)}.")
    try:
        text = read_text(path, MAX_BYTES).rstrip("\x1a")
        for kind, (marks, limit) in MAX_MARKS.items():
            if sum(map(text.count, marks)) > limit:
                raise ValueError(f"there are more {kind} than the limit of {limit}. Split the file.")
        prompts = _parsed(reader(text), path.parent, str(path))
    except (ValueError, csv.Error, RecursionError) as error:
        raise DqcError(f"{path}: {error}") from error
    if not (prompts := [Prompt(p.text.strip(), p.seed, p.arguments) for p in prompts if p.text.strip()]):
        raise DqcError(f"{path} holds no prompts. Put one on each line or row.")
    return prompts


def _names_a_file(text: str) -> bool:
    is_path = re.fullmatch(r"(~|\.{0,2})[/\\]\S*|\S+\.[a-zA-Z]{2,5}", text)
    return text.lower().endswith(tuple(READERS)) or is_path is not None or os.path.isfile(text)


def _parsed(rows: Iterable[_Row], folder: Path, origin: str) -> list[Prompt]:
    prompts: list[Prompt] = []
    unused: dict[str, None] = {}
    for where, row in rows:
        if len(prompts) == MAX_PROMPTS:
            raise ValueError(f"there are more prompts than the limit of {MAX_PROMPTS}. Split them.")
        columns = {column_name(str(key)): value for key, value in row.items()} if isinstance(row, Mapping) else {}
        text = columns.pop(_prompt_key(columns, where)) if isinstance(row, Mapping) else row
        filled = {name: value for name, value in columns.items() if not (value is None or _is_blank(value))}
        seed, arguments = _seed(filled.pop("seed", None), where), _arguments(filled, folder, where)
        prompts.append(Prompt(_checked(text, where), seed, arguments))
        unused |= dict.fromkeys(filled)
    if unused:
        logger.warning(
            "Of %s, dqc does not use: %.500s. It reads prompt, negative_prompt, seed and image.",
            origin,
            ", ".join(unused),
        )
    return prompts


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _prompt_key(columns: Mapping[str, Any], where: str) -> str:
    if (name := next((name for name in PROMPT_COLUMNS if name in columns), None)) is None:
        raise ValueError(f"{where} has no key called 'prompt' or 'prompts'. Add one.")
    return name


def _checked(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"the prompt of {where} is not text. Put it in double quotes.")
    if len(text) > MAX_PROMPT_LENGTH:
        raise ValueError(f"{where} is longer than the limit of {MAX_PROMPT_LENGTH} characters. Shorten it.")
    if FENCE.fullmatch(text):
        raise ValueError(f"{where} is a Markdown fence, with other text around the block. Keep only what is inside.")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{where} holds half of a character. Save or type it as UTF-8.")
    return text


def _seed(value: object, where: str) -> int | None:
    if value is None:
        return None
    whole = re.fullmatch(r"(\d{1,19})([.,]0{1,2})?", str(value).strip())  # Spreadsheets write 42.0.
    if not whole or int(whole[1]) > MAX_SEED:
        raise ValueError(f"the seed of {where} is {value!r:.40}. Write a whole number from 0, with no separators.")
    return int(whole[1])


def _arguments(columns: dict[str, Any], folder: Path, where: str) -> dict[str, Any]:
    """It takes those that it uses out of `columns`. A picture's path counts from the file's folder."""
    arguments: dict[str, Any] = {}
    for name in list(columns):
        if name in NEGATIVE_COLUMNS:
            arguments["negative_prompt"] = _checked(columns.pop(name), where).strip()
        elif picture := _PICTURE_COLUMN.fullmatch(name):
            values = value if isinstance(value := columns.pop(name), list) else [value]
            pictures = [
                folder.absolute() / os.path.expanduser(one.strip()) if isinstance(one, str) else one for one in values
            ]
            arguments.setdefault(picture[1], []).extend(pictures)
    return {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in arguments.items()
    }


def _numbered_lines(text: str) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _lines(text: str) -> Iterator[_Row]:
    for place, (where, line) in enumerate(_numbered_lines(text)):
        if (place or column_name(line) not in STRONG_NAMES) and not RULE.fullmatch(line):
            yield where, line


def _json(text: str) -> Iterator[_Row]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(text)
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
    items: Iterable[Any] = document if isinstance(document, list) else [document]
    if isinstance(document, dict):
        fields = {column_name(key): value for key, value in document.items()}
        if isinstance(listed := fields.pop(_prompt_key(fields, "the top object")), list):
            items = _with_side_keys(listed, fields)
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _with_side_keys(items: list[Any], fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What stands beside the list holds for every prompt in it. Only the first gets the keys that are not used."""
    is_used = {name: name in ("seed", *NEGATIVE_COLUMNS) or _PICTURE_COLUMN.fullmatch(name) for name in fields}
    used = {name: value for name, value in fields.items() if is_used[name]}
    if len(items) * len(json.dumps(used)) > MAX_BYTES:
        raise ValueError("with the keys beside the list, the prompts are past the limit of 16 MB. Split them.")
    for place, item in enumerate(items):
        yield (used if place else fields) | (item if isinstance(item, dict) else {"prompt": item})


def _json_lines(text: str) -> Iterator[_Row]:
    for where, line in _numbered_lines(text):
        try:
            yield where, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where} is not valid JSON: {error.msg}.") from error


READERS: dict[str, Callable[[str], Iterable[_Row]]] = {
    ".txt": _lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": _json,
    ".jsonl": _json_lines,
}
