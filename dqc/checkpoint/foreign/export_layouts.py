"""The configs and tensors that vLLM-Omni, ModelOpt's readers and compressed-tensors open without dqc."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dqc.checkpoint.foreign import omni_names
from dqc.checkpoint.foreign.export import FolderLayout, Layout, Specs
from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.foreign.export_kinds import Inputs, LayerKind
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError, suggest
from dqc.layers import quant_layers
from dqc.models.inventory import weighted_layers
from dqc.models.roles import Role
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Decision
from dqc.quant_methods import QuantSpec, fp4

_DYNAMIC_OR_NONE = Inputs.DYNAMIC, Inputs.UNQUANTIZED


def _only_kind(model: nn.Module) -> LayerKind:
    return LayerKind.of(next(iter(quant_layers(model).values())).spec)


def _unquantized_names(model: nn.Module) -> list[str]:
    quantized = quant_layers(model)
    dense = (name for name, layer in weighted_layers(model) if isinstance(layer, nn.Linear) and name not in quantized)
    return list(dict.fromkeys(alias for name in dense for alias in omni_names.server_names(name)))


def _renamed(piece: Piece, field: str, values: Tensor) -> Piece:
    return Piece(f"{piece.name.rpartition('.')[0]}.{field}", piece.start, values)


class _ReadByOmni(FolderLayout):
    """vLLM-Omni takes one kind of layer for a whole model, fuses some layers, and never quantizes others."""

    def _why_unquantized(self, model: nn.Module, name: str, decision: Decision) -> str | None:
        tables = omni_names.ALWAYS_DENSE, omni_names.DENSE_IN_STOCK_METHODS
        if any(fnmatchcase(name, glob) for table in tables for glob in table.get(type(model).__name__, ())):
            return "vLLM-Omni keeps it dense"
        if decision.role is Role.MODULATION and decision.made_weight_only:
            return f"modulation, which {self.name} cannot hold weight-only"
        return super()._why_unquantized(model, name, decision)

    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        super()._require_fit(model, specs)
        if len(kinds := dict.fromkeys(LayerKind.of(spec) for spec in specs.values() if spec)) > 1:
            self._refuse(f"{' and '.join(map(str, kinds))} in one model")

    def _fusions(self, model: nn.Module, specs: Specs) -> Iterable[list[str]]:
        fusions: dict[str, list[str]] = {}
        for name in specs:
            fusions.setdefault(omni_names.fused_name(name), []).append(name)
        return fusions.values()

    def _fused_layers_share_a_scale(self, spec: QuantSpec) -> bool:
        """vLLM gives a fused layer its parts' largest scale. It requantizes FP8 codes to suit, but not NVFP4."""
        return spec.method == "nvfp4"


class Omni(_ReadByOmni):
    name = "vllm-omni"
    kinds = (
        LayerKind("int8"),
        LayerKind("fp8", granularity="tensor"),
        LayerKind("fp8", Inputs.STATIC, "tensor"),
        LayerKind("fp8", granularity="block"),
        LayerKind("mxfp8"),
        LayerKind("mxfp4"),
        LayerKind("mxfp4", dual_scale=True),
    )

    def config(self, model: nn.Module) -> dict[str, Any]:
        """Omni hands every key to a constructor, so there can be no others."""
        kind = _only_kind(model)
        method = kind.method
        config: dict[str, Any] = {"quant_method": method, f"is_checkpoint_{method}_serialized": True}
        if kind.dual_scale:
            config = {"quant_method": "mxfp4_dualscale", "is_checkpoint_serialized": True}
        if method in ("int8", "fp8"):
            config["activation_scheme"] = "static" if kind.inputs is Inputs.STATIC else "dynamic"
        if kind.granularity == "block":
            config["weight_block_size"] = [128, 128]
        return config | {"ignored_layers": _unquantized_names(model)}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        values = piece.values
        if field == "weight" and spec.method == "mxfp4":  # Unpacked, in the smallest dtype that holds each value.
            yield Piece(piece.name, 2 * piece.start, fp4.E2M1.decode(values).to(torch.float8_e4m3fn))
            if spec.weights.outer_block and piece.start == 0:  # This method's reader insists on a smoothing scale.
                yield _renamed(piece, "mul_scale", values.new_ones(2 * values.shape[1], dtype=torch.float32))
        else:
            yield _renamed(piece, "weight_dual_scale", values[..., None]) if field == "weight_scale_2" else piece


class ModelOpt(_ReadByOmni):
    name = "modelopt"
    ALGORITHMS: ClassVar = {
        LayerKind("fp8"): "FP8_PER_CHANNEL_PER_TOKEN",
        LayerKind("fp8", Inputs.STATIC, "tensor"): "FP8",
        LayerKind("nvfp4", Inputs.STATIC): "NVFP4",
        LayerKind("nvfp4", Inputs.UNQUANTIZED): "W4A16_NVFP4",
    }
    kinds = tuple(ALGORITHMS)
    VLLM_METHODS: ClassVar = {"NVFP4": "modelopt_fp4", "MIXED_PRECISION": "modelopt_mixed"}

    def config(self, model: nn.Module) -> dict[str, Any]:
        kind = _only_kind(model)
        aliases = [alias for name in quant_layers(model) for alias in omni_names.server_names(name)]
        # vLLM also skips any layer whose name merely contains an entry. As a glob, an entry matches only whole names.
        quantized = "\n".join(aliases)
        ignore = [f"[{name[0]}]{name[1:]}" if name in quantized else name for name in _unquantized_names(model)]
        config: dict[str, Any] = {"quant_algo": self.ALGORITHMS[kind]} | (
            {"group_size": 16} if kind.method == "nvfp4" else {}
        )
        if kind.inputs is Inputs.UNQUANTIZED:  # vLLM-Omni knows this algorithm only as one of a mix.
            config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": dict.fromkeys(aliases, config)}
        # Omni's Wan pipeline insists on vLLM's own name for the method. Its other pipelines derive that.
        is_wan = type(model).__name__.startswith("Wan")
        method = self.VLLM_METHODS.get(config["quant_algo"], "modelopt") if is_wan else "modelopt"
        return {"quant_method": method, **config, "ignore": ignore}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        is_by_channel = field == "weight_scale" and LayerKind.of(spec) == LayerKind("fp8")
        yield piece._replace(values=piece.values.flatten()) if is_by_channel else piece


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
            "ignore": _unquantized_names(model),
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


LAYOUTS: dict[str, type[Layout]] = {layout.name: layout for layout in (ComfyUI, Omni, ModelOpt, CompressedTensors)}


def layout_named(name: str, recipe: Recipe) -> Layout | None:
    """None for dqc's own."""
    word, known = name.strip().lower().replace("_", "-"), ("dqc", *LAYOUTS)
    if word not in known:
        raise DqcError(f"dqc cannot write the format {name!r}.{suggest(word, known)} It writes: {', '.join(known)}.")
    return None if word == "dqc" else LAYOUTS[word](recipe)
