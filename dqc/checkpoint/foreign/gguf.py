"""GGUF files. The `gguf` package dequantizes the blocks, which dqc reads a few at a time.

That package's header reader trusts every count, and makes several arrays for each item. So dqc walks the header itself.
"""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.foreign import roundings
from dqc.checkpoint.foreign.weights import Dequantized, Tensors
from dqc.checkpoint.lazy_tensors import mapped, reshaped
from dqc.checkpoint.tensor_files import (
    DTYPES,
    MAX_DIMENSIONS,
    MAX_NAME_LENGTH,
    FileVersion,
    ReadableTensor,
    StoredTensor,
    require_container,
    version_of,
)
from dqc.errors import DqcError, first_line

MAX_ENTRIES = 30_000
# In all of a header's arrays. A text encoder's file lists its vocabulary and its merges.
MAX_STRINGS = 2_000_000
# A value's type -> its `struct` code.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_USUAL_ALIGNMENT = 32
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})")


class _Entry(NamedTuple):
    # From the end of the header.
    offset: int
    name: str
    shape: tuple[int, ...]
    type_number: int


class _Header:
    """Raises `ValueError` or `LookupError` at a damaged one."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._bytes_left, self._strings_left = file, size, MAX_STRINGS
        if self._unpack("4sI") not in ((b"GGUF", 2), (b"GGUF", 3)):
            raise ValueError("it is not little-endian GGUF of version 2 or 3")
        tensor_count, field_count = self._unpack("QQ")
        if max(tensor_count, field_count) > MAX_ENTRIES:
            raise ValueError(f"it lists more than {MAX_ENTRIES:,} entries, which is dqc's limit")
        self.fields = {self._name(): self._value() for _ in range(field_count)}
        self.entries = [self._entry() for _ in range(tensor_count)]
        alignment = self.fields.get("general.alignment", _USUAL_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment}")
        self.end = file.tell() + -file.tell() % alignment

    def _entry(self) -> _Entry:
        name, (dimensions,) = self._name(), self._unpack("I")
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(f"{name} has {dimensions} dimensions")
        *sizes, type_number, offset = self._unpack(f"{dimensions}QIQ")
        # GGUF lists dimensions last first. ComfyUI-GGUF reshapes some tensors to fit its blocks, and records that.
        shape = tuple(self.fields.get(f"comfy.gguf.orig_shape.{name}", reversed(sizes)))
        is_shape = all(type(size) is int and 0 <= size < 1 << 62 for size in shape)
        if not is_shape or math.prod(shape) != math.prod(sizes):
            raise ValueError(f"{name} does not have the shape {list(shape)}")
        return _Entry(offset, name, shape, type_number)

    def _value(self) -> Any:
        """A number, a string as short as a name, or an array as short as a shape. All else is skipped."""
        (kind,) = self._unpack("I")
        if kind in _NUMBERS:
            return self._unpack(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._short_string()
        kind, count = self._unpack("IQ") if kind == _ARRAY else (kind, 1)
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= MAX_DIMENSIONS:
            return self._unpack(f"{count}{_NUMBERS[kind]}")
        else:
            self._skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return None

    def _short_string(self) -> str | None:
        (length,) = self._unpack("Q")
        if length <= MAX_NAME_LENGTH:
            return self._unpack(f"{length}s")[0].decode(errors="replace")
        self._skip(length)
        return None

    def _skip_strings(self, count: int) -> None:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"it lists more than {MAX_STRINGS:,} strings, which is dqc's limit")
        for _ in range(count):
            self._skip(*self._unpack("Q"))

    def _name(self) -> str:
        (length,) = self._unpack("Q")
        if length > MAX_NAME_LENGTH:
            raise ValueError(f"a name has more than {MAX_NAME_LENGTH} bytes")
        return self._unpack(f"{length}s")[0].decode()

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._file.read(self._charged(struct.calcsize(f"<{codes}"))))

    def _skip(self, length: int) -> None:
        self._file.seek(self._charged(length), os.SEEK_CUR)

    def _charged(self, length: int) -> int:
        self._bytes_left -= length
        if self._bytes_left < 0:
            raise ValueError("its header runs past its end")
        return length


def read_gguf(path: Path) -> Tensors:
    """With the other shards' tensors, if llama.cpp split the file."""
    tensors: Tensors = {}
    for shard in _shards_of(path):
        found = _read_shard(shard)
        if twice := tensors.keys() & found.keys():
            raise DqcError(f"{min(twice)} is in two shards of {path}. Keep only the shards of one model together.")
        tensors |= found
    return tensors


def architecture_of(path: Path) -> Any:
    with _header_of(_shards_of(path)[0]) as (header, _):
        return header.fields.get("general.architecture")


def shard_names(path: Path) -> list[str]:
    if not (match := _SHARD.fullmatch(path.stem)) or not (count := int(match["count"])):
        return [path.name]
    return [f"{match['stem']}-{number:05}-of-{count:05}{path.suffix}" for number in range(1, count + 1)]


def _shards_of(path: Path) -> list[Path]:
    shards = list(map(path.with_name, shard_names(path)))
    if absent := next((shard for shard in shards if shard != path and not shard.is_file()), None):
        raise DqcError(f"{path} is one of {len(shards)} shards. Put {absent.name} beside it, and the others too.")
    return shards


@contextmanager
def _header_of(path: Path) -> Iterator[tuple[_Header, FileVersion]]:
    try:
        with path.open("rb") as file:
            version = version_of(os.fstat(file.fileno()))
            require_container(path, file, "GGUF")
            header = _Header(file, version[0])
        yield header, version
    except (OSError, ValueError, LookupError, TypeError, struct.error) as error:
        raise DqcError(f"{path} is cut short or damaged ({first_line(error)}). Download it again.") from error


def _read_shard(path: Path) -> Tensors:
    import gguf

    tensors: Tensors = {}
    kinds, end = {kind.value: kind for kind in gguf.GGML_QUANT_SIZES}, 0
    with _header_of(path) as (header, version):
        for entry in sorted(header.entries):
            if (kind := kinds.get(entry.type_number)) is None:
                raise _unknown_type(path, entry, f"of GGUF's type {entry.type_number}")
            block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            blocks, rest = divmod(math.prod(entry.shape), block_values)
            overlaps, end = entry.offset < end, entry.offset + blocks * block_bytes
            if rest or overlaps or header.end + end > version[0] or entry.name in tensors:
                raise ValueError(f"the header misplaces {entry.name}")
            tensors[entry.name] = _tensor(path, version, entry, kind, header.end + entry.offset)
    return tensors


def _unknown_type(path: Path, entry: _Entry, what: str) -> DqcError:
    return DqcError(
        f"{entry.name} in {path} is {what}, which the gguf package cannot dequantize. Upgrade gguf, or use another "
        "version of the model."
    )


def _tensor(path: Path, version: FileVersion, entry: _Entry, kind: Any, offset: int) -> ReadableTensor:
    import gguf

    shape = entry.shape
    if kind.name in DTYPES:
        return StoredTensor(path, DTYPES[kind.name], shape, offset, version)

    def dequantize(blocks: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        dequantize(torch.zeros(1, block_bytes, dtype=torch.uint8))
    except NotImplementedError as error:
        raise _unknown_type(path, entry, kind.name) from error
    count = math.prod(shape) // block_values
    blocks = StoredTensor(path, torch.uint8, (count, block_bytes), offset, version)
    values = mapped(blocks, dequantize, torch.float32, (count, block_values))
    return Dequantized.of(f"GGUF {kind.name}", reshaped(values, shape), roundings.gguf_type(kind))
