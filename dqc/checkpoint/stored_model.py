"""One model as its files hold it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dqc.checkpoint.layout import COMPUTE_DTYPES, QuantizationConfig
from dqc.checkpoint.location import GENERATION_CONFIG
from dqc.checkpoint.tensor_files import ReadableTensor, commonest_dtype
from dqc.errors import DqcError
from dqc.models.classes import CONFIG_KEY
from dqc.models.time_table import ROWS_KEY
from dqc.speedups import States, parse_states


@dataclass(frozen=True)
class StoredModel:
    model_class: Any
    # Its folder, or the single file that holds it.
    origin: Path
    config: dict[str, Any]
    quantization: QuantizationConfig | None
    tensors: dict[str, ReadableTensor]
    # Set if `tensors` are converted as they are read, so that the model's own library could not load its files.
    converted_dtype: torch.dtype | None = None
    # For people: what was dequantized or ignored.
    notes: tuple[str, ...] = ()
    # False if it is known only from headers on the hub.
    is_here: bool = True
    # Another tool's formats whose activations that tool quantizes, and dqc does not.
    unrounded_formats: tuple[str, ...] = ()
    # For a single file: the folder that its config came from.
    config_folder: Path | None = None

    @property
    def generation_config_path(self) -> Path:
        return (self.config_folder or self.origin) / GENERATION_CONFIG

    @property
    def files(self) -> list[Path]:
        return sorted({tensor.path for tensor in self.tensors.values()})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def speedups(self) -> States:
        return parse_states(self.config.get(CONFIG_KEY))

    @property
    def needs_dqc(self) -> bool:
        return bool(self.quantization or self.converted_dtype or self.speedups or ROWS_KEY in self.config)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that most of the weights have, or had before they were quantized."""
        if self.quantization:
            return self.quantization.dtype
        return self.converted_dtype or commonest_dtype(self.tensors.values(), COMPUTE_DTYPES.values())

    def require_hosts_arithmetic(self) -> None:
        """For a score, which must be that of the file in the program that runs it."""
        if self.unrounded_formats:
            raise DqcError(
                f"{self.origin.name} has layers in {' and '.join(self.unrounded_formats)}, whose activations its own "
                "program quantizes and dqc does not, so a score would flatter it. Make the pictures in that program, "
                "and compare the folders."
            )


def is_quantized_by_dqc(config: dict[str, Any]) -> bool:
    return isinstance(stored := config.get(CONFIG_KEY), dict) and stored.get("quant_method") == "dqc"
