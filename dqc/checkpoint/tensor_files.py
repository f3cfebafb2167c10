"""Safetensors files, read and written in pieces.

The safetensors library maps whole files, which fails for one that is larger than RAM, and writes only tensors that
are all in memory at once.
"""

from __future__ import annotations

import json
import math
import os
import re
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import torch
from pydantic import Field, TypeAdapter
from torch import Tensor

from dqc.errors import DqcError, first_line
from dqc.io.text import MAX_JSON_BYTES, parse_json

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
COPY_PIECE = 1 << 22
MAX_NAME_LENGTH, MAX_DIMENSIONS = 512, 16
_LENGTH = struct.Struct("<Q")
# A kind of file -> how it starts, and what to do with one under another suffix.
_CONTAINERS = {
    "safetensors": (rb'.{4}\0{4}\{\s*"', "Rename it to end in .safetensors."),
    "GGUF": (rb"GGUF", "Rename it to end in .gguf."),
    "torch.save or ZIP": (rb"PK\x03\x04|\x80\x02\x8a\x0a", "dqc reads neither, because loading a pickle can run code."),
}
# A file's size, and the times at which it and its inode last changed.
FileVersion = tuple[int, int, int]


def version_of(status: os.stat_result) -> FileVersion:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class ReadableTensor(ABC):
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor."""

    def rows(self, start: int, stop: int) -> Tensor:
        """As a matrix, with all dimensions after the first flattened."""
        columns = math.prod(self.shape[1:])
        return self.read(start * columns, stop * columns).view(stop - start, columns)

    def whole(self) -> Tensor:
        return self.read(0, self.numel).view(self.shape)


@dataclass(frozen=True, eq=False)
class HeldTensor(ReadableTensor):
    values: Tensor

    @classmethod
    def of(cls, path: Path, values: Tensor) -> HeldTensor:
        return cls(path, values.dtype, tuple(values.shape), values)

    def read(self, start: int, stop: int) -> Tensor:
        return self.values.reshape(-1)[start:stop].contiguous()

    def rows(self, start: int, stop: int) -> Tensor:
        """Flattening first would copy the whole of a strided weight for each piece."""
        return self.values[start:stop].reshape(stop - start, math.prod(self.shape[1:])).contiguous()


@dataclass(frozen=True)
class StoredTensor(ReadableTensor):
    offset: int
    # Of the file when its header was read. None for one that dqc is writing, or that is still on the hub.
    version: FileVersion | None = None

    @classmethod
    def described(
        cls, path: Path, offset: int, dtype_name: str, shape: list[int], version: FileVersion | None = None
    ) -> StoredTensor:
        if dtype_name not in DTYPES:
            raise DqcError(f"{path} holds {dtype_name} tensors, which dqc cannot read. Use the original weights.")
        return cls(path, DTYPES[dtype_name], tuple(shape), offset, version)

    def read(self, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                is_whole = start == stop or file.readinto(values.view(torch.uint8).numpy().data) == values.nbytes
                is_same = self.version in (None, version_of(os.fstat(file.fileno())))  # After the read, to cover it.
        except OSError as error:
            raise DqcError(f"{self.path} can no longer be read ({error.strerror}). Restore it.") from error
        if not (is_whole and is_same):
            raise DqcError(f"{self.path} changed while it was being read. Wait for its writer, then run again.")
        return values

    def write(self, start: int, values: Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            file.write(values.detach().to("cpu", self.dtype).reshape(-1).view(torch.uint8).numpy().data)


class Piece(NamedTuple):
    """Values for the tensor that is called `name` on disk, from its flat position `start` on."""

    name: str
    start: int
    values: Tensor


def pieces_of(name: str, stored: ReadableTensor) -> Iterator[Piece]:
    for start in range(0, stored.numel, COPY_PIECE):
        yield Piece(name, start, stored.read(start, min(start + COPY_PIECE, stored.numel)))


def memory_mapped(tensors: Mapping[str, ReadableTensor]) -> dict[str, Tensor]:
    """Those that lie in a file as they are. The system can drop their pages, and a write to one stays private."""
    whole_file = cache(lambda path: torch.UntypedStorage.from_file(str(path), False, path.stat().st_size))
    views = {}
    for name, stored in tensors.items():
        if isinstance(stored, StoredTensor) and stored.offset % stored.dtype.itemsize == 0:
            storage = whole_file(stored.path)[stored.offset : stored.offset + stored.nbytes]
            views[name] = torch.empty(0, dtype=stored.dtype, device="cpu").set_(storage).view(stored.shape)
    return views


def commonest_dtype(tensors: Iterable[ReadableTensor], among: Iterable[torch.dtype]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel
    return max(among, key=counts.__getitem__)


def some_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")


def read_header(path: Path) -> dict[str, StoredTensor]:
    return _parse(path)[0]


def read_metadata(path: Path) -> dict[str, str]:
    return _parse(path)[1]


_Count = Annotated[int, Field(ge=0, lt=1 << 62)]


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: Annotated[list[_Count], Field(max_length=MAX_DIMENSIONS, fail_fast=True)]
    data_offsets: tuple[_Count, _Count]


_ENTRY = TypeAdapter(_Entry)


def require_container(path: Path, file: BinaryIO, expected: str) -> None:
    """A file of another kind under this suffix is whole, so fetching it again would not help. Rewinds `file`."""
    start = file.read(23)
    file.seek(0)
    if start == b"version https://git-lfs":
        raise DqcError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in that folder.")
    for kind, (signature, cure) in _CONTAINERS.items():
        if re.match(signature, start, re.DOTALL):
            if kind != expected:
                raise DqcError(f"{path} seems to be a {kind} file, whatever its name says. {cure}")
            return


def _parse(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    try:
        with path.open("rb") as file:
            version = version_of(os.fstat(file.fileno()))
            require_container(path, file, "safetensors")
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            if length > version[0]:
                raise ValueError("it does not start with a safetensors header")
            if length > MAX_JSON_BYTES:
                raise ValueError(f"its header has more than {MAX_JSON_BYTES:,} bytes, which is dqc's limit")
            header = {**parse_json(file.read(length))}
        metadata = {**(header.pop("__metadata__", None) or {})}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not text")
        if any(len(name) > MAX_NAME_LENGTH for name in header):
            raise ValueError(f"a tensor's name has more than {MAX_NAME_LENGTH} characters")
        entries = {name: _ENTRY.validate_python(entry) for name, entry in header.items()}
        tensors, start, end = {}, _LENGTH.size + length, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            tensors[name] = StoredTensor.described(path, start + end, entry.dtype, entry.shape, version)
            if entry.data_offsets != (end, end := end + tensors[name].nbytes):
                raise ValueError(f"the header misplaces {name}")
        if start + end != version[0]:
            raise ValueError(f"it has {version[0]:,} bytes, and its header describes {start + end:,}")
    except (OSError, ValueError, TypeError, struct.error) as error:
        raise DqcError(
            f"{path} is missing, cut short or damaged ({first_line(error)}). Copy or download it again."
        ) from error
    return tensors, metadata


def create_file(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> dict[str, StoredTensor]:
    """Write a header for tensors of these shapes and dtypes, and return the places for their values."""
    header: dict[str, dict[str, object]] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    starts, end = {}, 0
    # Wide dtypes go first, which leaves every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("r+b" if path.exists() else "wb") as file:  # A resumed run keeps the values that are there.
        file.write(_LENGTH.pack(len(text)) + text)
    base = _LENGTH.size + len(text)
    return {name: StoredTensor(path, t.dtype, tuple(t.shape), base + starts[name]) for name, t in tensors.items()}
