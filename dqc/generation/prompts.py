"""Read prompts from .txt, .csv, .tsv, .json and .jsonl files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.io.text import StrPath, read_text

MAX_BYTES = 16_000_000
MAX_PROMPTS = 100_000
MAX_PROMPT_LENGTH = 20_000
# In order of preference. PartiPrompts says "Prompt", DrawBench "Prompts".
COLUMNS = ("prompt", "prompts", "caption", "captions", "text")
DELIMITERS = ",;\t|"
# How far down a header may stand, below titles and notes.
HEADER_SEARCH_ROWS = 20


def builtin_prompts() -> list[str]:
    """People, text, texture and scenes in turn, so that any first few are varied."""
    return read_prompts(Path(__file__).with_name("prompts.txt"))


def read_prompts(file: StrPath) -> list[str]:
    path = Path(file).expanduser()
    readers = {".txt": _lines, ".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json_lines}
    if (reader := readers.get(path.suffix.lower())) is None:
        raise DqcError(f"{path} is not a kind of prompt file that dqc reads. Save it as {', '.join(readers)}.")
    try:
        prompts = [prompt.strip() for prompt in reader(read_text(path, MAX_BYTES).rstrip("\x1a")) if prompt.strip()]
    except (ValueError, csv.Error, RecursionError) as error:
        raise DqcError(f"{path}: {error}") from error
    if not prompts:
        raise DqcError(f"{path} holds no prompts. Put one on each line or row.")
    return checked(prompts)


def checked(prompts: list[str]) -> list[str]:
    if len(prompts) > MAX_PROMPTS:
        raise DqcError(f"There are {len(prompts)} prompts, and the limit is {MAX_PROMPTS}. Split them.")
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) > MAX_PROMPT_LENGTH:
            raise DqcError(f"Prompt {number} is longer than the limit of {MAX_PROMPT_LENGTH} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", prompt):
            raise DqcError(f"Prompt {number} holds half of a character. Save or type it as UTF-8.")
    return prompts


def _lines(text: str) -> list[str]:
    lines = [line for line in text.split("\n") if line.strip()]
    return lines[1:] if lines and _normal(lines[0]) in COLUMNS[:2] else lines


def _table(text: str) -> list[str]:
    delimiters = DELIMITERS
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's own way of naming the separator.
        delimiters, text = declared[1], text[declared.end() :]
    headers = [header for delimiter in delimiters if (header := _find_header(text, delimiter))]
    if not headers:
        raise ValueError(
            "no column is called 'prompt'. Add a header row that names it, or save one prompt a line as .txt."
        )
    # A title that says "Prompts" is one cell; the real header below it has more.
    width, header_row, column, delimiter = max(headers, key=lambda header: header[0])
    reader = _reader(text, delimiter, strict=True)
    prompts = []
    try:
        for row, cells in enumerate(reader):
            if row <= header_row or not any(cell.strip() for cell in cells):
                continue
            if any(cell.strip() for cell in cells[width:]):
                if width > 1:
                    raise ValueError(
                        f"line {reader.line_num} has more cells than the header. "
                        f"Put a prompt that holds {delimiter!r} in double quotes."
                    )
                cells = [text.split("\n")[reader.line_num - 1]]  # With one column, the separator is just text.
            if column < len(cells) and _normal(cells[column]) not in COLUMNS[:2]:  # Joined files repeat the header.
                prompts.append(cells[column])
    except csv.Error as error:
        raise ValueError(
            f'line {reader.line_num} has unbalanced quotes ({error}). Write a quote in a cell as "".'
        ) from error
    return prompts


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    # Tab-separated exports such as PartiPrompts leave quotes as they are, even at the start of a cell.
    literal = delimiter == "\t" and re.search(r'(?m)(^|\t)"(?!(?:[^"]|"")*+"(\t|$))', text)
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    return csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def _find_header(text: str, delimiter: str) -> tuple[int, int, int, str] | None:
    """(named columns, row, prompt column, delimiter) of the widest early row that names a prompt column."""
    found = []
    for row, cells in zip(range(HEADER_SEARCH_ROWS), _reader(text, delimiter), strict=False):
        names = [_normal(cell) for cell in cells]
        if wanted := next((name for name in COLUMNS if name in names), None):
            if names.count(wanted) > 1:
                raise ValueError(f"two columns are called {wanted!r}. Rename one.")
            rank = -COLUMNS.index(wanted) // 2 if wanted not in COLUMNS[:2] else 0
            found.append((rank, sum(map(bool, names)), -row, len(names), names.index(wanted)))
    if not found:
        return None
    _, _, row, width, column = max(found)
    return width, -row, column, delimiter


def _json(text: str) -> list[str]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(text)
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
    if isinstance(document, dict):
        document = _field(document, "the top object")
    items = document if isinstance(document, list) else [document]
    return [_prompt_of(item, f"item {number}") for number, item in enumerate(items, 1)]


def _json_lines(text: str) -> list[str]:
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            prompts += [_prompt_of(json.loads(line), f"line {number}")] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not valid JSON: {error.msg}.") from error
    return prompts


def _prompt_of(item: Any, where: str) -> str:
    prompt = _field(item, where) if isinstance(item, dict) else item
    if not isinstance(prompt, str):
        raise ValueError(f"the prompt of {where} is not text. Put it in double quotes.")
    return prompt


def _field(record: dict[str, Any], where: str) -> Any:
    fields = {_normal(key): value for key, value in record.items()}
    if (name := next((name for name in COLUMNS if name in fields), None)) is None:
        raise ValueError(f"{where} has no key called 'prompt' or 'prompts'. Add one.")
    return fields[name]


def _normal(name: str) -> str:
    return name.strip().strip("\ufeff").lower()
