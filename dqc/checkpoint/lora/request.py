"""The LoRAs that the user named, each as FILE[:SCALE][:alpha=ALPHA][@COMPONENT]."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object

# One of them, several, or "FILE[@COMPONENT]" -> scale.
Loras = StrPath | Sequence[StrPath] | Mapping[StrPath, float]
_FILE_AND_OPTIONS = re.compile(r"(?P<file>.*\.safetensors)(?P<options>[:@].*)", re.IGNORECASE | re.DOTALL)
_PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# As an alpha: each layer's own rank, so that nothing is scaled.
RANK = "rank"


@dataclass(frozen=True)
class Lora:
    path: Path
    scale: float = 1.0
    # None: wherever the file's keys say.
    component: str | None = None
    # For layers with no alpha tensor: a number, or `RANK`. None: as the header says.
    alpha: float | str | None = None

    @property
    def adapter_config(self) -> dict[str, Any]:
        """peft's `save_pretrained` keeps alpha in a file beside the weights."""
        beside = self.path.with_name(PEFT_CONFIG)
        return read_json_object(beside) if self.path.name == _PEFT_WEIGHTS and beside.is_file() else {}

    @property
    def settings(self) -> tuple[float, str | None, float | str | None, dict[str, Any]]:
        """All that decides the merge besides the file's bytes, for cache keys."""
        return self.scale, self.component, self.alpha, self.adapter_config


def parse_loras(loras: Loras | None) -> list[Lora]:
    if isinstance(loras, Mapping):
        return [_parse(file, [str(scale)]) for file, scale in loras.items()]
    return [_parse(file, []) for file in ([loras] if isinstance(loras, str | os.PathLike) else loras or ())]


def _parse(given: StrPath, scales: list[str]) -> Lora:
    file, components, alphas = str(given), [], []
    if not os.path.isfile(os.path.expanduser(file)) and (match := _FILE_AND_OPTIONS.fullmatch(file)):
        file = match["file"]
        scales = scales + re.findall(r":(?!alpha=)([^:@]*)", match["options"])
        alphas = re.findall(r":alpha=([^:@]*)", match["options"])
        components = [name.strip() for name in re.findall(r"@([^:@]*)", match["options"])]
    try:
        (scale,) = map(float, scales or ["1"])
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise DqcError(f"The LoRA {given} has no usable scale. Give one number, as in FILE:0.8, or none.")
    if len(components) > 1 or "" in components:
        raise DqcError(f"The LoRA {given} must name one component after @, as in FILE@transformer_2.")
    if not (path := Path(file).expanduser()).is_file() or path.suffix.lower() != ".safetensors":
        raise DqcError(f"The LoRA {file} is not a .safetensors file here. Download it, and name the file.")
    return Lora(path, scale, next(iter(components), None), _parse_alpha(given, alphas))


def _parse_alpha(given: StrPath, alphas: list[str]) -> float | str | None:
    if alphas in ([], [RANK]):
        return next(iter(alphas), None)
    if len(alphas) > 1 or not re.fullmatch(r"\d+(\.\d+)?", alphas[0]):
        raise DqcError(f"The LoRA {given} has no usable alpha. Give one, as in FILE:alpha=16 or FILE:alpha={RANK}.")
    return float(alphas[0])
