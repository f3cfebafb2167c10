"""Keys that name a piece of work by everything that decides its result."""

from __future__ import annotations

import hashlib
import json
import uuid
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

SOURCE_SUFFIXES = (".py", ".cpp", ".h")
# Raise one when an entry of its kind would come out otherwise, or be read otherwise, under the same key.
# tests/io/test_cache_versions.py holds each to a stored result.
VERSIONS = {
    "weights": 2,  # In a fleet's cache, or from a peer.
    "journal": 2,  # A half-written checkpoint.
    "calibration": 1,
    "references": 3,
    "checksums": 1,
}


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_describe).encode()).hexdigest()[:32]


def entry_version(kind: str) -> int | str:
    """Any other kind is compiled code, or was learned by running kernels, so every change of the source drops it."""
    return VERSIONS.get(kind) or source_digest()


@cache
def source_digest() -> str:
    """Of dqc's own code, whose change may change any result, whether or not the version number moved."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in SOURCE_SUFFIXES)
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.detach().cpu().double().numpy()]
    if isinstance(value, Image.Image | np.ndarray):
        array = np.asarray(value)
        return [array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, type | torch.dtype | torch.device):
        return str(value)
    return uuid.uuid4().hex  # Nothing shows whether a callback still does the same, so it never matches.
