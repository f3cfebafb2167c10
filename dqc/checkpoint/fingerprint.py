"""Keys that change whenever anything that could change a picture does."""

from __future__ import annotations

import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dqc.checkpoint.lora import Loras, files_and_scales
from dqc.checkpoint.source import Source


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_describe).encode()).hexdigest()[:32]


def source_key(source: Source) -> str:
    """Hashing tens of gigabytes would take minutes, so a weight file counts by its place, size and times."""
    weights = sorted({tensor.path for model in source.models.values() for tensor in model.tensors.values()})
    small = [path for name in source.accessories for path in sorted(source.folder_of(name).iterdir()) if path.is_file()]
    configs = {name: model.config for name, model in source.models.items()}
    return key_of(source.pipeline_index, configs, [_identity(path) for path in (*weights, *small)])


def lora_key(loras: Loras | None) -> str:
    return key_of([(_identity(path), scale) for path, scale in files_and_scales(loras)])


def _identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.detach().cpu().double().numpy()]
    if isinstance(value, Image.Image | np.ndarray):
        array = np.asarray(value)
        return [array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, type | torch.dtype):
        return str(value)
    return uuid.uuid4().hex  # Nothing shows whether a callback still does the same, so it never matches.
