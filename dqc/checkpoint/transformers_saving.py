"""Keep a quantized transformers model's own `save_pretrained` from writing a folder that loads as noise."""

from __future__ import annotations

import weakref
from typing import Any

from dqc.checkpoint.layout import TRANSFORMERS_VARIANT
from dqc.errors import DqcError


class SaveAsVariant:
    """Stands in for one model's `save_pretrained`, and gives its files the names that only dqc looks for.

    transformers skips a quantization method that it does not know, and gives those layers random weights.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's memory until the next collection.

    def __call__(
        self, save_directory: Any, *, variant: str | None = None, max_shard_size: int | str = "5GB", **options: Any
    ) -> Any:
        if variant:
            raise DqcError(f"A model that dqc quantized cannot be saved as the variant {variant}. Leave that out.")
        model: Any = self._model()
        options |= {"variant": TRANSFORMERS_VARIANT, "max_shard_size": max_shard_size, "save_original_format": False}
        return type(model).save_pretrained(model, save_directory, **options)

    def __reduce__(self) -> Any:
        return type(self), (self._model(),)
