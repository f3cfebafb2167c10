"""ComfyUI's scaled FP8 and INT8 files, whose layers have their makers' names and fusions.

diffusers' converter knows how to rename and split dense weights. So each quantized weight goes through it as a
narrow stand-in that holds the numbers of its rows, and the result says which rows each diffusers layer takes.
"""

from __future__ import annotations

import bisect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from dqc.checkpoint import classes
from dqc.checkpoint.foreign.layers import SPELLINGS, Tensors, Usage, adopt, quantized_layers
from dqc.checkpoint.source import StoredModel
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor
from dqc.errors import DqcError, first_line
from dqc.quant_methods.rotation import GROUPS

PREFIX = "model.diffusion_model."
MARKER, DESCRIPTOR = "scaled_fp8", "comfy_quant"
FORMATS = ("float8_e4m3fn", "int8_tensorwise")
SCALE_NAMES = (*SPELLINGS["weight_scale"], *SPELLINGS["input_scale"])


@dataclass(frozen=True, eq=False)
class ChosenRows(ReadableTensor):
    matrix: Tensor
    rows: Tensor

    def read(self, start: int, stop: int) -> Tensor:
        columns = self.shape[1]
        chosen = self.matrix.view(torch.uint8)[self.rows[start // columns : -(-stop // columns)]]
        return chosen.view(self.dtype).view(-1)[start % columns :][: stop - start]


def is_comfy(path: Path, header: Mapping[str, ReadableTensor]) -> bool:
    return any(name.rpartition(".")[2] in (MARKER, DESCRIPTOR) for name in header) or bool(_metadata(path))


def read_comfy(
    path: Path, header: Mapping[str, ReadableTensor], model_class: Any, config: dict[str, Any]
) -> StoredModel:
    prefix = PREFIX if any(name.startswith(PREFIX) for name in header) else ""
    state = {name: tensor for name, tensor in load_file(path).items() if name.startswith(prefix)}
    layers = quantized_layers({name: header[name] for name in state})
    descriptions = _metadata(path)
    usages = [_usage(path, layer, state, descriptions.get(layer.removeprefix(prefix)), prefix) for layer in layers]
    firsts = [0, *accumulate(len(state[f"{layer}.weight"]) for layer in layers)]
    plain = {
        name: tensor
        for name, tensor in state.items()
        if name.rpartition(".")[2] not in (MARKER, DESCRIPTOR, *SCALE_NAMES)
    }
    for layer, first, end in zip(layers, firsts, firsts[1:], strict=False):
        plain[f"{layer}.weight"] = torch.arange(first, end)[:, None].repeat(1, 2).to(torch.complex128)

    tensors: Tensors = {}
    usage_of = {}
    for name, tensor in _with_diffusers_names(path, plain, prefix, model_class, config).items():
        if tensor.dtype != torch.complex128:
            tensors[name] = HeldTensor.of(path, tensor)
            continue
        numbers = tensor.real.long()
        place = bisect.bisect_right(firsts, int(numbers.min())) - 1
        if numbers.shape[1:] != (2,) or numbers.max() >= firsts[place + 1]:
            raise DqcError(
                f"diffusers reshapes or joins {name}, which its codes cannot follow. Start from the original."
            )
        layer = name.removesuffix(".weight")
        tensors |= _rows_of(path, state, layers[place], layer, numbers[:, 0] - firsts[place])
        usage_of[layer] = usages[place]
    return StoredModel(model_class, path, config, *adopt(tensors, usage_of.__getitem__, path))


def _metadata(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("_quantization_metadata", '{"layers": {}}')
    try:
        return {name.removeprefix(PREFIX): own for name, own in json.loads(text)["layers"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DqcError(f"The quantization metadata in {path} is damaged. Download it again.") from error


def _usage(path: Path, layer: str, state: Mapping[str, Tensor], described: Any, prefix: str) -> Usage:
    if f"{layer}.weight" not in state or state[f"{layer}.weight"].ndim < 2 or not len(state[f"{layer}.weight"]):
        raise DqcError(f"{layer} in {path} is quantized, but has no weight matrix. Start from the original weights.")
    has_input_scale = any(f"{layer}.{name}" in state for name in SPELLINGS["input_scale"])
    if prefix + MARKER in state:  # A marker of two elements asks for unquantized activations.
        return Usage("static" if has_input_scale and state[prefix + MARKER].numel() != 2 else "none")
    try:
        if f"{layer}.{DESCRIPTOR}" in state:
            described = json.loads(state[f"{layer}.{DESCRIPTOR}"].numpy().tobytes())
        described = {**described.get("params", {}), **described}
    except (ValueError, TypeError, AttributeError) as error:
        raise DqcError(f"{path} does not say how {layer} is quantized. Download it again.") from error
    group = described.get("convrot_groupsize", GROUPS[0]) if described.get("convrot") else 0
    if described.get("format") not in FORMATS or (
        group and (group not in GROUPS or state[f"{layer}.weight"].shape[1] % group)
    ):
        raise DqcError(
            f"{layer} in {path} is {described}. Of ComfyUI's layouts dqc reads {' and '.join(FORMATS)}, rotated in "
            f"groups of up to {GROUPS[0]}: start from the original weights."
        )
    if described.get("full_precision_matrix_mult"):
        return Usage("none", rotation=group)
    dynamic = "tensor" if described["format"] == "float8_e4m3fn" else "dynamic"
    return Usage("static" if has_input_scale else dynamic, rotation=group)


def _with_diffusers_names(
    path: Path, state: dict[str, Tensor], prefix: str, model_class: Any, config: dict[str, Any]
) -> dict[str, Tensor]:
    from diffusers.loaders import single_file_model as loaders

    bare = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    model: Any = classes.build_on_meta(model_class, config)
    if model.state_dict().keys() <= bare.keys():
        return bare
    try:
        kind = loaders.SINGLE_FILE_LOADABLE_CLASSES[loaders._get_single_file_loadable_mapping_class(model_class)]
        return kind["checkpoint_mapping_fn"](checkpoint=state, config=dict(model.config))
    except Exception as error:  # The converters raise anything at a file for another model.
        raise DqcError(
            f"diffusers cannot read {path} as a {model_class.__name__} ({first_line(error)}). "
            "Name the diffusers model that it is a version of with --config (config=)."
        ) from error


def _rows_of(path: Path, state: Mapping[str, Tensor], source: str, layer: str, rows: Tensor) -> Tensors:
    codes = state[f"{source}.weight"].flatten(1)
    tensors: Tensors = {f"{layer}.weight": ChosenRows(path, codes.dtype, (len(rows), codes.shape[1]), codes, rows)}
    for name in SCALE_NAMES:
        if (scales := state.get(f"{source}.{name}")) is not None:
            is_by_row = scales.numel() == len(codes) > 1
            tensors[f"{layer}.{name}"] = HeldTensor.of(path, scales.reshape(-1, 1)[rows] if is_by_row else scales)
    return tensors
