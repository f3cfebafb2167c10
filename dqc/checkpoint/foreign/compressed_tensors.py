"""The compressed-tensors layout, read and written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from dqc.checkpoint.foreign.export import FolderLayout, Inputs, LayerKind
from dqc.checkpoint.foreign.layers import Usage
from dqc.checkpoint.foreign.omni import renamed, unquantized_names
from dqc.checkpoint.stored_patterns import matches
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.quant_methods import QuantSpec

COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
)
_DYNAMIC_OR_NONE = Inputs.DYNAMIC, Inputs.UNQUANTIZED


def usages(config: Mapping[str, Any], path: Path) -> Callable[[str], Usage]:
    groups = list(config["config_groups"].values())
    arguments = [group[side] for group in groups for side in ("weights", "input_activations") if group.get(side)]
    formats = {config["format"], *(group.get("format") or config["format"] for group in groups)}
    obstacles = {
        f"the format {min(formats - set(COMPRESSED_FORMATS), default='')}": not formats <= set(COMPRESSED_FORMATS),
        "transforms": bool(config.get("transform_config")),
        "zero points": any(not own.get("symmetric", True) for own in arguments),
        "integers of other than 8 bits": any(own["type"] == "int" and own["num_bits"] != 8 for own in arguments),
        "activations of another kind than the weights": any(
            (inputs := group.get("input_activations"))
            and any(inputs[key] != group["weights"][key] for key in ("type", "num_bits"))
            for group in groups
        ),
    }
    if found := [words for words, applies in obstacles.items() if applies]:
        raise DqcError(f"{path} uses {found[0]}, which dqc cannot read. Start from the original weights.")

    def usage_of(layer: str) -> Usage:
        def closeness(target: str) -> int:
            is_pattern = target.startswith("re:") and matches(target[3:], layer)
            return 3 if target == layer else 2 if is_pattern else int(target == "Linear")

        inputs = max(groups, key=lambda group: max(map(closeness, group["targets"]), default=0)).get(
            "input_activations"
        )
        if not inputs:
            return Usage("none")
        if inputs.get("dynamic") is not True:
            return Usage("static")
        return Usage("tensor" if inputs.get("strategy") == "tensor" else "dynamic")

    return usage_of


class CompressedTensors(FolderLayout):
    name = "compressed-tensors"
    kinds = (
        *(LayerKind("int8", inputs) for inputs in (*_DYNAMIC_OR_NONE, Inputs.STATIC)),
        *(LayerKind("fp8", inputs) for inputs in (*_DYNAMIC_OR_NONE, Inputs.STATIC)),
        *(LayerKind("fp8", inputs, "tensor") for inputs in (*_DYNAMIC_OR_NONE, Inputs.STATIC)),
        *(LayerKind("fp8", inputs, "block") for inputs in _DYNAMIC_OR_NONE),
        *(LayerKind(method, inputs) for method in ("mxfp8", "mxfp4") for inputs in _DYNAMIC_OR_NONE),
        *(LayerKind("nvfp4", inputs) for inputs in (Inputs.STATIC, Inputs.UNQUANTIZED)),
    )
    FORMATS: ClassVar = {"int8": "int", "fp8": "float", "mxfp8": "mxfp8", "mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack"}

    def config(self, model: nn.Module) -> dict[str, Any]:
        groups: dict[LayerKind, dict[str, Any]] = {}
        for name, layer in quant_layers(model).items():
            spec = layer.spec
            group: dict[str, Any] = {
                "targets": [],
                "weights": self._arguments(spec, is_input=False),
                "input_activations": spec.activations and self._arguments(spec, is_input=True),
                "format": f"{self.FORMATS[spec.method]}-quantized",
            }
            groups.setdefault(LayerKind.of(spec), group)["targets"].append(name)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
            "ignore": unquantized_names(model),
        }

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        values = piece.values.reshape(1) if piece.values.ndim == 0 else piece.values
        if spec.method == "nvfp4" and field in ("weight_scale_2", "input_scale"):
            yield renamed(piece, f"{field.partition('_')[0]}_global_scale", values.reciprocal())
        elif field == "weight" and spec.weights.element == "e2m1":
            yield renamed(piece, "weight_packed", values)
        else:
            yield renamed(piece, field.removesuffix("_inv"), values)

    @staticmethod
    def _arguments(spec: QuantSpec, is_input: bool) -> dict[str, Any]:
        scheme = spec.matmul().activations if is_input else spec.weights
        assert scheme is not None
        layout: dict[str, Any] = {"strategy": "tensor" if scheme.is_per_tensor else "token" if is_input else "channel"}
        if scheme.block_rows > 1:
            layout = {"strategy": "block", "block_structure": [scheme.block_rows, scheme.block_columns]}
        elif scheme.block_columns:
            layout = {"strategy": "tensor_group" if scheme.outer_block else "group", "group_size": scheme.block_columns}
        if scheme.scale != "fp32":
            layout["scale_dtype"] = "torch.float8_e4m3fn" if scheme.outer_block else "torch.uint8"
        return {
            "num_bits": 4 if scheme.element == "e2m1" else 8,
            "type": "int" if scheme.element == "int8" else "float",
            "symmetric": True,
            "dynamic": is_input and ("local" if scheme.outer_block else not spec.static_activations),
            **layout,
        }
