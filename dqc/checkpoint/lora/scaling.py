"""The factor on a low-rank product: alpha / rank, wherever the trainer noted alpha."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dqc.checkpoint.lora.keys import Layer
from dqc.checkpoint.lora.matrices import MisfitError
from dqc.checkpoint.lora.request import Lora
from dqc.errors import DqcError

# peft options under which the tensors alone do not say what the adapter computes.
_UNMERGEABLE_OPTIONS = ("fan_in_fan_out", "use_qalora", "alora_invocation_tokens", "layer_replication")
# These initializations subtract their starting point from the model, so the adapter belongs to other weights.
_INITIALIZATIONS_THAT_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Scaling:
    # peft's config. In a pipeline's file, each option has its component's prefix.
    options: Mapping[str, Any]

    @classmethod
    def of(cls, lora: Lora, metadata: Mapping[str, str], alpha_is_in_header: bool) -> Scaling:
        try:
            options = lora.adapter_config | json.loads(metadata.get("lora_adapter_metadata", "{}"))
        except (ValueError, TypeError) as error:
            raise DqcError(f"The adapter metadata in {lora.path} is damaged. Download it again.") from error
        return cls(options or ({"lora_alpha": metadata.get("alpha")} if alpha_is_in_header else {}))

    def factor(self, layer: Layer, rank: int | None) -> float:
        """`rank` is None for a LoKr of two full matrices, which LyCORIS does not scale and peft does."""
        try:
            self._require_mergeable(layer)
            if "alpha" in layer.entries:
                alpha = _only_number(layer)
            else:
                alpha = self._patterned(layer, "alpha_pattern", "lora_alpha", "alpha")
                rank = rank or self._patterned(layer, "rank_pattern", "r")
            if alpha is None or rank is None:
                return 1.0
            factor = float(alpha) / (math.sqrt(rank) if self._option(layer, "use_rslora") else rank)
        except (re.error, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise MisfitError(f"its adapter config is damaged ({error})") from error
        if not math.isfinite(factor):
            raise MisfitError(f"its alpha is {alpha}")
        return factor

    def _require_mergeable(self, layer: Layer) -> None:
        for name in _UNMERGEABLE_OPTIONS:
            if self._option(layer, name):
                raise MisfitError(f"it was trained with peft's {name}")
        if str(start := self._option(layer, "init_lora_weights")).startswith(_INITIALIZATIONS_THAT_CHANGE_THE_MODEL):
            raise MisfitError(f"it was trained on weights that peft's {start} initialization had changed")

    def _option(self, layer: Layer, name: str) -> Any:
        return self.options.get(layer.prefix + name, self.options.get(name))

    def _patterned(self, layer: Layer, patterns: str, *defaults: str) -> Any:
        for pattern, value in (self._option(layer, patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer.name):
                return value
        return next((value for name in defaults if (value := self._option(layer, name)) is not None), None)


def _only_number(layer: Layer) -> float:
    if (alpha := layer.entries["alpha"].tensor).numel != 1:
        raise MisfitError(f"its alpha holds {alpha.numel} numbers")
    return float(alpha.read(0, 1))
