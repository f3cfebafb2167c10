"""The rows that the parts send, on screen and on disk as each arrives."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# A part's output is its log, and the lines with this prefix are its rows.
ROW_PREFIX = "ROW "


def send(row: Row) -> None:
    """From a part's process. The row gets a line of its own, whatever a library left unfinished."""
    print(f"\n{ROW_PREFIX}{json.dumps(row, default=str)}", flush=True)


class Results:
    def __init__(self, folder: Path, missing: dict[str, str]) -> None:
        self.folder = folder.resolve()
        self.parts: dict[str, dict[str, Any]] = {}
        self._header: Row = {"machine": {}, "missing": missing}
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "profile.txt"):
            (folder / name).write_text("")

    @property
    def all_ok(self) -> bool:
        return all(part["status"] == "ok" for part in self.parts.values())

    def set_status(self, part: str, status: str) -> None:
        self.parts.setdefault(part, {"rows": []})["status"] = status
        self.log(f"===== {part}: {status}\n")
        print(f"{part}: {status}", flush=True)
        self._write()

    def add(self, part: str, row: Row) -> None:
        if "machine" in row:
            self._header |= row
        else:
            self.parts[part]["rows"].append(row)
            print("  " + ", ".join(f"{key}: {_cell(value)}" for key, value in row.items() if value), flush=True)
        self._write()

    def log(self, text: str) -> None:
        with (self.folder / "log.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def text(self) -> str:
        """The first parts come last, where a terminal or a log's tail still shows them."""
        sections = [f"{name}: {part['status']}\n{_table(part['rows'])}" for name, part in reversed(self.parts.items())]
        return "\n".join([*sections, ", ".join(f"{key} {value}" for key, value in self._header["machine"].items())])

    def _write(self) -> None:
        (self.folder / "results.json").write_text(json.dumps(self._header | {"parts": self.parts}, indent=1))
        (self.folder / "results.txt").write_text(self.text() + "\n", encoding="utf-8")


def _table(rows: list[Row]) -> str:
    header = list(dict.fromkeys(key for row in rows for key, value in row.items() if value is not None))
    lines = [header, *([_cell(row.get(key)) for key in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines if line)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
