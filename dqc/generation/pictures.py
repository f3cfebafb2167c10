"""Open the pictures that people bring, as they see them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dqc.errors import DqcError

PICTURE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def upright_8_bit(picture: Image.Image) -> Image.Image:
    """Turned as its EXIF tag says. Pillow's own conversion would clip deeper pixels to white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, whose range is not known")
    return picture


def opened(value: Any) -> Any:
    """A path, or a list with paths, as RGB pictures. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [opened(item) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        with Image.open(Path(value).expanduser()) as picture:
            return upright_8_bit(picture).convert("RGB")
    except PICTURE_ERRORS as error:
        raise DqcError(f"Cannot read {value} as a picture ({error}). Name a PNG, JPEG or WebP file.") from error


def with_pictures(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: opened(value) if name.endswith(("image", "images")) else value for name, value in arguments.items()}
