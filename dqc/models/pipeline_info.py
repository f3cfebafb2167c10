"""What a pipeline takes and returns, for the usual kind and for a `ModularPipeline`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dqc.errors import DqcError, suggest
from dqc.models import classes

# dqc sets these itself, so that both sides get the same and their outputs can be read.
RESERVED = ("prompt", "class_labels", "generator", "output_type", "return_dict")


@dataclass(frozen=True)
class Signature:
    pipeline: str
    # Argument -> whether it must be given.
    arguments: Mapping[str, bool]

    @classmethod
    def of(cls, pipeline_class: Any, index: Mapping[str, Any], blocks: Any = None) -> Signature:
        """A modular pipeline's arguments are its blocks' inputs."""
        if hasattr(pipeline_class, "default_blocks_name"):
            name = index.get("_blocks_class_name") or pipeline_class.default_blocks_name
            inputs = (blocks or classes.find_class("diffusers", name)()).inputs
            return cls(pipeline_class.__name__, {one.name: bool(one.required) for one in inputs if one.name})
        parameters = list(inspect.signature(pipeline_class.__call__).parameters.values())[1:]
        arguments = {p.name: p.default is p.empty for p in parameters if p.kind != p.VAR_KEYWORD}
        is_image_to_image = "image" in arguments and "strength" in arguments
        return cls(pipeline_class.__name__, arguments | ({"image": True} if is_image_to_image else {}))

    @property
    def condition(self) -> str | None:
        return next((name for name in ("prompt", "class_labels") if name in self.arguments), None)

    def check(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name in RESERVED:
                raise DqcError(f"dqc sets the argument {name} itself. Use --prompt and --seeds instead.")
            if name not in self.arguments:
                raise DqcError(f"{self.pipeline} takes no argument {name!r}.{suggest(name, self.arguments)}")
        for name, is_needed in self.arguments.items():
            if is_needed and name not in (*given, *RESERVED):
                raise DqcError(
                    f"{self.pipeline} needs the argument {name}. Pass --arg {name}=..., or --image for a picture."
                )


def pixels_of(output: Any, pipeline: str) -> tuple[np.ndarray, bool]:
    """[frames, height, width, 3] in 0..1, and whether they are a video. A batch of pictures counts as frames too."""
    if hasattr(output, "kwargs_mapping"):  # A modular pipeline returns its whole state.
        values = next((output.get(name) for name in ("images", "videos") if output.get(name) is not None), ())
    else:
        values = output[0]
    pixels = values.float().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
        raise DqcError(f"{pipeline} returned an array of shape {pixels.shape}, which is neither pictures nor video.")
    frames = pixels.reshape(-1, *pixels.shape[-3:])[..., :3].astype(np.float32)
    if pixels.dtype == np.uint8:
        frames /= 255
    return np.broadcast_to(frames, (*frames.shape[:3], 3)), pixels.ndim == 5 and pixels.shape[1] > 1
