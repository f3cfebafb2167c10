"""vLLM-Omni's layout, read and written, and its rules for the other layouts that it serves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint.foreign import omni_names
from dqc.checkpoint.foreign.export import FolderLayout, Inputs, LayerKind, Specs
from dqc.checkpoint.foreign.layers import Usage
from dqc.checkpoint.tensor_files import Piece
from dqc.layers import quant_layers
from dqc.models.inventory import weighted_layers
from dqc.models.roles import Role
from dqc.planning.selection import Decision
from dqc.quant_methods import QuantSpec, fp4

OMNI_METHODS = ("int8", "fp8", "mxfp8", "mxfp4", "mxfp4_dualscale")


def usages(method: str, config: Mapping[str, Any]) -> Callable[[str], Usage]:
    activations = "static" if config.get("activation_scheme") == "static" else "dynamic"
    return lambda layer: Usage(activations, is_unpacked_fp4=method.startswith("mxfp4"))


def only_kind(model: nn.Module) -> LayerKind:
    return LayerKind.of(next(iter(quant_layers(model).values())).spec)


def unquantized_names(model: nn.Module) -> list[str]:
    quantized = quant_layers(model)
    dense = (name for name, layer in weighted_layers(model) if isinstance(layer, nn.Linear) and name not in quantized)
    aliases = (alias for name in dense for alias in (*omni_names.server_names(name), *omni_names.sglang_names(name)))
    return list(dict.fromkeys(aliases))


def renamed(piece: Piece, field: str, values: Tensor) -> Piece:
    return Piece(f"{piece.name.rpartition('.')[0]}.{field}", piece.start, values)


class ReadByOmni(FolderLayout):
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


class Omni(ReadByOmni):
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
        kind = only_kind(model)
        method = kind.method
        config: dict[str, Any] = {"quant_method": method, f"is_checkpoint_{method}_serialized": True}
        if kind.dual_scale:
            config = {"quant_method": "mxfp4_dualscale", "is_checkpoint_serialized": True}
        if method in ("int8", "fp8"):
            config["activation_scheme"] = "static" if kind.inputs is Inputs.STATIC else "dynamic"
        if kind.granularity == "block":
            config["weight_block_size"] = [128, 128]
        return config | {"ignored_layers": unquantized_names(model)}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        values = piece.values
        if field == "weight" and spec.method == "mxfp4":  # Unpacked, in the smallest dtype that holds each value.
            yield Piece(piece.name, 2 * piece.start, fp4.E2M1.decode(values).to(torch.float8_e4m3fn))
            if spec.weights.outer_block and piece.start == 0:  # This method's reader insists on a smoothing scale.
                yield renamed(piece, "mul_scale", values.new_ones(2 * values.shape[1], dtype=torch.float32))
        else:
            yield renamed(piece, "weight_dual_scale", values[..., None]) if field == "weight_scale_2" else piece
