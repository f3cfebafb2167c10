"""Safetensors files, read and written in pieces.

The safetensors library maps whole files, whose pages then count as the process's memory, and writes only
tensors that are all in memory at once. It still validates every file that is read here.
"""

from __future__ import annotations

import json
import math
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dqc.errors import DqcError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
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
_LENGTH = struct.Struct("<Q")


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


@dataclass(frozen=True, eq=False)
class HeldTensor(ReadableTensor):
    """Mostly a view of a mapped file, so its pages can be dropped at any time."""

    values: Tensor

    @classmethod
    def of(cls, path: Path, values: Tensor) -> HeldTensor:
        return cls(path, values.dtype, tuple(values.shape), values)

    def read(self, start: int, stop: int) -> Tensor:
        return self.values.reshape(-1)[start:stop]


@dataclass(frozen=True)
class StoredTensor(ReadableTensor):
    offset: int

    @classmethod
    def described(cls, path: Path, offset: int, dtype_name: str, shape: list[int]) -> StoredTensor:
        if dtype_name not in DTYPES:
            raise DqcError(f"{path} holds {dtype_name} tensors, which dqc cannot read. Use the original weights.")
        return cls(path, DTYPES[dtype_name], tuple(shape), offset)

    def read(self, start: int, stop: int) -> Tensor:
        raw = torch.empty((stop - start) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(raw.numpy().data) != len(raw):
                raise DqcError(f"{self.path} shrank while it was being read. Wait for its writer, then run again.")
        return raw.view(self.dtype)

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


def commonest_dtype(tensors: Iterable[ReadableTensor], among: Iterable[torch.dtype]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel
    return max(among, key=counts.__getitem__)


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise DqcError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in that folder.")
            with safe_open(path, "pt"):
                file.seek(0)
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise DqcError(f"{path} is missing, cut short or damaged ({error}). Copy or download it again.") from error
    header.pop("__metadata__", None)
    start = _LENGTH.size + length
    return {
        name: StoredTensor.described(path, start + entry["data_offsets"][0], entry["dtype"], entry["shape"])
        for name, entry in header.items()
    }


def create_file(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, StoredTensor]:
    """Write a header for tensors of these shapes and dtypes, and return the places for their values."""
    header: dict[str, dict[str, object]] = {"__metadata__": {"format": "pt"}}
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
