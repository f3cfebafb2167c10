"""Open the pictures that people bring, as they see them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch.utils._pytree import tree_leaves

from dqc.errors import DqcError

PICTURE_NAMES = ("image", "images")
PICTURE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def upright_8_bit(picture: Image.Image) -> Image.Image:
    """Turned as its EXIF tag says. Pillow's own conversion would clip deeper pixels to white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, whose range is not known")
    return picture


def opened(value: Any, mode: str = "RGB") -> Any:
    """A path, or a list with paths, as pictures. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [opened(item, mode) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        with Image.open(Path(value).expanduser()) as picture:
            return upright_8_bit(picture).convert(mode)
    except PICTURE_ERRORS as error:
        raise DqcError(f"Cannot read {value} as a picture ({error}). Name a PNG, JPEG or WebP file.") from error


def with_pictures(arguments: Mapping[str, Any], mode: str) -> dict[str, Any]:
    return {name: opened(value, mode) if name.endswith(PICTURE_NAMES) else value for name, value in arguments.items()}


def pictures_among(arguments: Mapping[str, Any]) -> list[Image.Image]:
    values = [value for name, value in arguments.items() if name.endswith(PICTURE_NAMES)]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Image.Image)]


def picture_mode(autoencoder_config: Mapping[str, Any]) -> str:
    """An autoencoder takes alpha always or never."""
    return "RGBA" if 4 in map(autoencoder_config.get, ("in_channels", "input_channels")) else "RGB"
