"""Rename and convert a transformers checkpoint's tensors as its loader would, but only as each is read.

Files hold a matrix for each expert of a mixture, for example, and the model holds them stacked.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError, first_line


@dataclass(frozen=True, eq=False)
class _ConvertedTensor(ReadableTensor):
    name: str
    convert: Callable[[], dict[str, Tensor]]

    def read(self, start: int, stop: int) -> Tensor:
        return self.convert()[self.name].view(-1)[start:stop]


def as_the_model_holds(model: Any, tensors: Mapping[str, ReadableTensor]) -> dict[str, ReadableTensor]:
    """`model` is unquantized, and may be on `meta`."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError as error:
        raise DqcError(f"This transformers loads weights in a way that dqc does not know ({error}).") from error

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, ReadableTensor] = {}
    # The tensor that a conversion makes first -> (pattern, name) for each tensor that goes into it.
    inputs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if pattern and target in state:
            inputs[target].append((pattern, name))
        else:
            found[name if name in state else target] = tensors[name]

    @lru_cache(maxsize=1)  # A tensor is read in pieces, and one after another.
    def convert(target: str, read: Callable[[ReadableTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[inputs[target][0][0]])
        for pattern, name in inputs[target]:
            converter.add_tensor(target, name, pattern, read(tensors[name]))
        try:
            made = converter.convert(target, model=model, config=model.config)
        except Exception as error:  # Each conversion raises what it likes at a missing or misshapen part.
            path = tensors[inputs[target][0][1]].path
            raise DqcError(f"{path} cannot give {target} ({first_line(error)}). Download the model again.") from error
        return {name: (one[0] if isinstance(one, list) else one).contiguous() for name, one in made.items()}

    for target, parts in inputs.items():
        path, values = tensors[parts[0][1]].path, partial(convert, target, _values)
        for name, blank in convert(target, _blank).items():
            found[name] = _ConvertedTensor(path, blank.dtype, tuple(blank.shape), name, values)
    return found


def _values(stored: ReadableTensor) -> Tensor:
    return stored.read(0, stored.numel).view(stored.shape)


def _blank(stored: ReadableTensor) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")
