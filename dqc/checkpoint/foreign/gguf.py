"""GGUF files. The `gguf` package reads the header and dequantizes the blocks; dqc reads them a few at a time."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.foreign.weights import Dequantized, Tensors
from dqc.checkpoint.lazy_tensors import mapped, reshaped
from dqc.checkpoint.tensor_files import DTYPES, FileVersion, ReadableTensor, StoredTensor, version_of
from dqc.errors import DqcError, first_line


def read_gguf(path: Path) -> Tensors:
    import gguf

    try:
        version, reader = version_of(path.stat()), gguf.GGUFReader(path)
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        return {entry.name: _tensor(path, version, entry, _shape(reader, entry)) for entry in reader.tensors}
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise DqcError(
            f"{path} is cut short or damaged, or too new for the installed gguf package ({first_line(error)}). "
            "Download it again, or upgrade gguf."
        ) from error


def _shape(reader: Any, entry: Any) -> tuple[int, ...]:
    """GGUF lists dimensions last first. ComfyUI-GGUF reshapes some tensors to fit its blocks, and records that."""
    original = reader.get_field(f"comfy.gguf.orig_shape.{entry.name}")
    shape = tuple(map(int, original.contents() if original else reversed(entry.shape)))
    if math.prod(shape) != entry.n_elements:
        raise ValueError(f"{entry.name} does not have the shape {list(shape)}")
    return shape


def _tensor(path: Path, version: FileVersion, entry: Any, shape: tuple[int, ...]) -> ReadableTensor:
    import gguf

    kind, offset = entry.tensor_type, int(entry.data_offset)
    if kind.name in DTYPES:
        return StoredTensor(path, DTYPES[kind.name], shape, offset, version)

    def dequantize(blocks: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        dequantize(torch.zeros(1, block_bytes, dtype=torch.uint8))
    except NotImplementedError as error:
        raise DqcError(
            f"{entry.name} in {path} is {kind.name}, which the gguf package cannot dequantize. Upgrade gguf, or "
            "download another version of the model."
        ) from error
    count = math.prod(shape) // block_values
    blocks = StoredTensor(path, torch.uint8, (count, block_bytes), offset, version)
    values = mapped(blocks, dequantize, torch.float32, (count, block_values))
    return Dequantized.of(f"GGUF {kind.name}", reshaped(values, shape))
