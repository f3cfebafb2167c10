"""The configs and tensors that vLLM-Omni, ModelOpt's readers and compressed-tensors open without dqc."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dqc.checkpoint.foreign import omni_names
from dqc.checkpoint.foreign.export import Layout, kind_of
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError, suggest
from dqc.planning.convert import quant_layers
from dqc.planning.recipe import Recipe
from dqc.planning.selection import weighted_layers
from dqc.quant_methods import QuantSpec, fp4


def _only_kind(model: nn.Module) -> str:
    return kind_of(next(iter(quant_layers(model).values())).spec)


def _dense_names(model: nn.Module) -> list[str]:
    quantized = quant_layers(model)
    dense = (name for name, layer in weighted_layers(model) if isinstance(layer, nn.Linear) and name not in quantized)
    return list(dict.fromkeys(alias for name in dense for alias in omni_names.server_names(name)))


def _renamed(piece: Piece, field: str, values: Tensor) -> Piece:
    return Piece(f"{piece.name.rpartition('.')[0]}.{field}", piece.start, values)


class Omni(Layout):
    name = "vllm-omni"
    kinds = ("int8", "fp8 per-tensor", "fp8 per-tensor static", "fp8 128×128", "mxfp8", "mxfp4", "mxfp4 dual-scale")

    def config(self, model: nn.Module) -> dict[str, Any]:
        """Omni hands every key to a constructor, so there can be no others."""
        method, *options = _only_kind(model).split()
        config: dict[str, Any] = {"quant_method": method, f"is_checkpoint_{method}_serialized": True}
        if "dual-scale" in options:
            config = {"quant_method": "mxfp4_dualscale", "is_checkpoint_serialized": True}
        if method in ("int8", "fp8"):
            config["activation_scheme"] = "static" if "static" in options else "dynamic"
        if "128×128" in options:
            config["weight_block_size"] = [128, 128]
        return config | {"ignored_layers": _dense_names(model)}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        values = piece.values
        if field == "weight" and spec.method == "mxfp4":  # Unpacked, in the smallest dtype that holds each value.
            yield Piece(piece.name, 2 * piece.start, fp4.E2M1.decode(values).to(torch.float8_e4m3fn))
            if spec.weights.outer_block and piece.start == 0:  # This method's reader insists on a smoothing scale.
                yield _renamed(piece, "mul_scale", values.new_ones(2 * values.shape[1], dtype=torch.float32))
        else:
            yield _renamed(piece, "weight_dual_scale", values[..., None]) if field == "weight_scale_2" else piece


class ModelOpt(Layout):
    name = "modelopt"
    ALGORITHMS: ClassVar = {
        "fp8": "FP8_PER_CHANNEL_PER_TOKEN",
        "fp8 per-tensor static": "FP8",
        "nvfp4 static": "NVFP4",
        "nvfp4 weight-only": "W4A16_NVFP4",
    }
    kinds = tuple(ALGORITHMS)

    def config(self, model: nn.Module) -> dict[str, Any]:
        algorithm = self.ALGORITHMS[_only_kind(model)]
        quantized = "\n".join(alias for name in quant_layers(model) for alias in omni_names.server_names(name))
        # vLLM also skips any layer whose name merely contains an entry. As a glob, an entry matches only whole names.
        ignore = [f"[{name[0]}]{name[1:]}" if name in quantized else name for name in _dense_names(model)]
        group = {"group_size": 16} if "NVFP4" in algorithm else {}
        return {"quant_method": "modelopt", "quant_algo": algorithm, **group, "ignore": ignore}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        is_by_channel = field == "weight_scale" and kind_of(spec) == "fp8"
        yield piece._replace(values=piece.values.flatten()) if is_by_channel else piece


class CompressedTensors(Layout):
    name = "compressed-tensors"
    is_for_omni = False
    kinds = (
        *(
            f"{kind}{rest}"
            for kind in ("int8", "fp8", "fp8 per-tensor", "fp8 128×128", "mxfp8", "mxfp4")
            for rest in ("", " weight-only")
        ),
        *("int8 static", "fp8 static", "fp8 per-tensor static", "nvfp4 static", "nvfp4 weight-only"),
    )
    FORMATS: ClassVar = {"int8": "int", "fp8": "float", "mxfp8": "mxfp8", "mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack"}

    def config(self, model: nn.Module) -> dict[str, Any]:
        groups: dict[str, dict[str, Any]] = {}
        for name, layer in quant_layers(model).items():
            spec = layer.spec
            group: dict[str, Any] = {
                "targets": [],
                "weights": self._arguments(spec, is_input=False),
                "input_activations": spec.activations and self._arguments(spec, is_input=True),
                "format": f"{self.FORMATS[spec.method]}-quantized",
            }
            groups.setdefault(kind_of(spec), group)["targets"].append(name)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
            "ignore": _dense_names(model),
        }

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        values = piece.values.reshape(1) if piece.values.ndim == 0 else piece.values
        if spec.method == "nvfp4" and field in ("weight_scale_2", "input_scale"):
            yield _renamed(piece, f"{field.partition('_')[0]}_global_scale", values.reciprocal())
        elif field == "weight" and spec.weights.element == "e2m1":
            yield _renamed(piece, "weight_packed", values)
        else:
            yield _renamed(piece, field.removesuffix("_inv"), values)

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


LAYOUTS = {kind.name: kind for kind in (Omni, ModelOpt, CompressedTensors)}


def layout_named(name: str, recipe: Recipe) -> Layout | None:
    """None for dqc's own."""
    word, known = name.strip().lower().replace("_", "-"), ("dqc", *LAYOUTS)
    if word not in known:
        raise DqcError(f"dqc cannot write the format {name!r}.{suggest(word, known)} It writes: {', '.join(known)}.")
    return None if word == "dqc" else LAYOUTS[word](recipe)  # type: ignore[abstract]
