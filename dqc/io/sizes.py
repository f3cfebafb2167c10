"""Sizes in bytes, as people read and type them."""

from __future__ import annotations

import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, ValidationError
from rich import filesize

from dqc.errors import DqcError


class _Size(ByteSize):
    """The final B is optional, as in 500M, and nothing may follow the unit: 1,5GB must not read as one byte."""

    byte_sizes = {  # noqa: RUF012
        spelling: size
        for unit, size in ByteSize.byte_sizes.items()
        if unit.endswith("b")
        for spelling in (unit, unit.removesuffix("b"))
    }
    byte_string_re = re.compile(rf"{ByteSize.byte_string_pattern}\s*$")


def format_bytes(count: float) -> str:
    return "-" * (count < 0) + filesize.decimal(round(abs(count)))


def parse_bytes(text: str) -> int:
    """Read a size such as "500MB", "1.5 GB" or "2GiB"."""
    with suppress(ValidationError, OverflowError):
        if (size := int(TypeAdapter(_Size).validate_python(text))) > 0:
            return size
    raise DqcError(f"{text!r} is not a size. Write it like 500MB or 1.5GB.")
