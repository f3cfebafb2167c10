"""Find the header of a CSV or TSV file of prompts, and give its rows by column name."""

from __future__ import annotations

import csv
import re
from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

# PartiPrompts says "Prompt", DrawBench "Prompts".
STRONG_NAMES = ("prompt", "prompts")
# In order of preference. The last ones also occur as ordinary cells, so a header with them gets a closer look.
PROMPT_COLUMNS = (*STRONG_NAMES, "caption", "captions", "text")
DELIMITERS = ",;\t|"
# How far down a header may stand, below titles and notes.
HEADER_SEARCH_ROWS = 20
MAX_ROWS, MAX_COLUMNS, MAX_NAME_LENGTH = 150_000, 20_000, 200
# Markdown's line across a page, or under a table's header.
RULE = re.compile(r"\s*+:?[-=_*]{3,}+:?\s*")
_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt(ergebnis)?)[:\s]*+(\d+( prompts| rows)?)?")
_NO_HEADER = "Add a header row that names it, or save one prompt a line as .txt."


class _Header(NamedTuple):
    row: int
    names: list[str]
    prompt: str
    delimiter: str

    @property
    def width(self) -> int:
        """Up to the last column that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    @property
    def merit(self) -> tuple[bool, int, int]:
        """A title that says "Prompts" is one cell; the real header below it has more."""
        return self.prompt in STRONG_NAMES, sum(map(bool, self.names)), -self.row


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip()[:MAX_NAME_LENGTH].strip("\ufeff").lower())


def read_table(text: str) -> list[tuple[str, dict[str, str]]]:
    """Each row with its line, for messages. It raises ValueError."""
    delimiters, skipped = DELIMITERS, 0
    if declared := re.match(r'\n*+"?sep=([^\w\n"])"?\n', text):  # Excel's own way of naming the separator.
        delimiters, text, skipped = declared[1], text[declared.end() :], declared[0].count("\n")
        if delimiters not in DELIMITERS:
            raise ValueError(f"its separator is {delimiters!r}. Save it with commas, semicolons or tabs.")
    headers = [header for delimiter in delimiters for header in _possible_headers(text, delimiter)]
    if not headers:
        raise ValueError(f"no column is called 'prompt'. {_NO_HEADER}")
    header = max(headers, key=lambda header: header.merit)
    if twice := [name for name, count in Counter(filter(None, header.names)).items() if count > 1]:
        raise ValueError(f"two columns are called {twice[0]!r}. Rename one.")
    reader = _reader(text, header.delimiter, strict=True)
    try:
        rows = [(reader.line_num, cells) for cells in islice(reader, MAX_ROWS + 1)]
    except csv.Error as error:
        raise ValueError(
            f'line {reader.line_num + skipped} has unbalanced quotes ({error}). Write a quote in a cell as "".'
        ) from error
    if len(rows) > MAX_ROWS:
        raise ValueError(f"there are more rows than the limit of {MAX_ROWS}. Split them.")
    lines = text.split("\n")
    above, below = rows[: header.row], [(line, cells) for line, cells in rows[header.row + 1 :] if _filled(cells)]
    if header.prompt not in STRONG_NAMES and _may_be_data(header, [cells for _, cells in above], [c for _, c in below]):
        raise ValueError(
            f"{header.prompt!r} on line {rows[header.row][0] + skipped} could be a header or a cell. "
            f"No column is called 'prompt'. {_NO_HEADER}"
        )
    # Some programs end every row but the header with a separator.
    longest = max(len(header.names), min((len(cells) for _, cells in below), default=0))
    records, width = [], header.width
    for line, cells in below:
        if _is_total(cells):
            if line == below[-1][0]:
                break
            raise ValueError(f"line {line + skipped} could be a prompt or a spreadsheet's total. Remove or reword it.")
        if len(cells) > longest or _filled(cells[width:]):
            if len(header.names) > 1 or "\n" in "".join(cells):
                raise ValueError(
                    f"line {line + skipped} has more cells than the header. "
                    f"Put a prompt that holds {header.delimiter!r} in double quotes."
                )
            cells = [lines[line - 1]]  # With one column, the separator is just text.
        record = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
        prompt = record.get(header.prompt, "")
        is_header = column_name(prompt) in STRONG_NAMES  # Joined files repeat it.
        if prompt.strip() and not is_header and not RULE.fullmatch(prompt):
            records.append((f"line {line + skipped}", record))
    return records


def _is_total(cells: list[str]) -> bool:
    """Its label, and no other word."""
    worded = [cell.strip() for cell in cells if re.search(r"[^\W\d_]", cell)]
    return len(worded) == 1 and _TOTAL.fullmatch(worded[0]) is not None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    # Tab-separated exports such as PartiPrompts leave quotes as they are, even at the start of a cell.
    literal = delimiter == "\t" and re.search(r'(?m)(^|\t)"(?!(?:[^"]|"")*+"(\t|$))', text)
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # A StringIO would take four bytes a character.
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def _possible_headers(text: str, delimiter: str) -> list[_Header]:
    headers = []
    for row, cells in zip(range(HEADER_SEARCH_ROWS), _reader(text, delimiter), strict=False):
        if len(cells) > MAX_COLUMNS:
            raise ValueError(f"there are more columns than the limit of {MAX_COLUMNS}. Is it the right file?")
        names = [column_name(cell) for cell in cells]
        if prompt := next((name for name in PROMPT_COLUMNS if name in names), None):
            headers.append(_Header(row, names, prompt, delimiter))
    return headers


def _may_be_data(header: _Header, above: list[list[str]], below: list[list[str]]) -> bool:
    """Whether rows like it stand above it, or the prompts seem to be in another column than the one that it names."""
    words: Counter[int] = Counter()
    for cells in below:
        words.update({place: len(cell.split()) for place, cell in enumerate(cells)})
    others = (place for place, name in enumerate(header.names) if name != header.prompt and "negative" not in name)
    own = words[header.names.index(header.prompt)]
    is_title = (_filled(cells) < min(_filled(header.names), 2) for cells in above)
    return not all(is_title) or any(words[place] > own for place in others)
