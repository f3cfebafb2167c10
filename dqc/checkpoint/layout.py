"""dqc's checkpoint format: what its files, tensors and configs are called and hold. See docs/format.md."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.layers.folded import FOLDED_DTYPE, folded_tensor_names
from dqc.models.classes import CONFIG_KEY
from dqc.models.time_table import has_time_table
from dqc.quant_methods import Fields, QuantSpec
from dqc.rewrites.fold.installing import fold_of
from dqc.rewrites.fold.record import Fold
from dqc.speedups import SPEEDUPS, States, parse_states, states_of

# What this dqc writes. It reads all earlier ones.
FORMAT_VERSION = 3
COMPUTE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# transformers skips a quantization method that it does not know, and would read the codes as weights.
# Under this variant's file names it finds no weights at all.
TRANSFORMERS_VARIANT = "dqc"
# In a pipeline's index: the dtype that each component computes in.
DTYPES_KEY = "_dqc_dtypes"
FOLD_KEY = "folded_modulation"
_CONFIG_KEYS = ("quant_method", "format_version", "is_checkpoint_dqc_serialized", "dtype", "layers", FOLD_KEY)
_SPECS = TypeAdapter(dict[str, QuantSpec], config={"extra": "forbid"})


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    dtype: torch.dtype
    layers: dict[str, QuantSpec]
    speedups: States = dataclasses.field(default_factory=dict)
    fold: Fold | None = None

    @property
    def changes_weights(self) -> bool:
        return bool(self.layers or self.fold)

    @classmethod
    def of(cls, model: nn.Module) -> QuantizationConfig | None:
        layers, speedups, fold = quant_layers(model), states_of(model), fold_of(model)
        if not (layers or speedups or fold or has_time_table(model)):
            return None
        # FP32 islands may be among the layers, so the narrowest dtype is the model's.
        dtypes = {layer.compute_dtype for layer in layers.values()} or {own.dtype for own in model.parameters()}
        dtype = min((own for own in dtypes if own.is_floating_point), key=lambda dtype: dtype.itemsize)
        return cls(dtype, {name: layer.spec for name, layer in layers.items()}, speedups, fold)

    @classmethod
    def parse(cls, stored: Any, path: Path) -> QuantizationConfig:
        require_known_version(stored.get("format_version"), path)
        if unknown := sorted(stored.keys() - {*_CONFIG_KEYS, *SPEEDUPS}):
            raise DqcError(
                f"The {CONFIG_KEY} in {path} has the key {unknown[0]!r:.80}, which this dqc does not know, and which "
                "could change the result. Upgrade dqc, or remove the key if you added it."
            )
        try:
            layers = _SPECS.validate_python(stored["layers"])
            fold = Fold.model_validate(stored[FOLD_KEY]) if FOLD_KEY in stored else None
            return cls(COMPUTE_DTYPES[stored["dtype"]], layers, parse_states(stored), fold)
        except (KeyError, TypeError, ValidationError) as error:
            detail = error.errors()[0]["loc"] if isinstance(error, ValidationError) else error
            raise DqcError(
                f"The {CONFIG_KEY} in {path} is damaged, or from a newer dqc (at {detail}). "
                "Upgrade dqc, or quantize the model again."
            ) from error

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant_method": "dqc",
            "format_version": FORMAT_VERSION,
            # At such a key, vLLM-Omni reads each denoiser's own config, and does not reuse the first one's.
            "is_checkpoint_dqc_serialized": True,
            "dtype": dtype_name(self.dtype),
            "layers": _SPECS.dump_python(self.layers, mode="json", exclude_defaults=True),
            **to_jsonable_python(self.speedups),
            **({FOLD_KEY: self.fold.model_dump(mode="json")} if self.fold else {}),
        }


def require_known_version(version: object, path: Path) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise DqcError(f"{path} has format version {version}; this dqc reads up to {FORMAT_VERSION}. Upgrade dqc.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).lower().removeprefix("torch.")
    name = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}.get(name, name)
    if name not in COMPUTE_DTYPES:
        raise DqcError(f"{dtype} is not a dtype to compute in. Choose from: {', '.join(COMPUTE_DTYPES)}.")
    return COMPUTE_DTYPES[name]


def disk_name(field: str, spec: QuantSpec) -> str:
    """Other tools call 128×128 block scales `weight_scale_inv`, although they multiply like the rest."""
    if field == "weight_scale" and spec.weights.block_rows > 1:
        return "weight_scale_inv"
    return "weight" if field == "weight_codes" else field


def disk_fields(layer: str, spec: QuantSpec, fields: Fields) -> dict[str, Tensor]:
    """Views of a layer's tensors under the names and in the shapes that they have on disk."""
    tensor_scale = "weight_scale" if spec.weights.is_per_tensor else spec.weights.has_tensor_scale and "weight_scale_2"
    shapes = {tensor_scale: (), "input_scale": (), "mul_scale": (-1,)}
    return {f"{layer}.{disk_name(field, spec)}": t.view(shapes.get(field, t.shape)) for field, t in fields.items()}


def disk_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's own storage under the names and dtypes that it has on disk. Tied tensors appear once."""
    state = model.state_dict(keep_vars=True)
    tensors: dict[str, Tensor] = {names[0]: state[names[0]].detach() for names in tied_names(model)}
    for name, layer in quant_layers(model).items():
        for field in layer.fields:
            del tensors[f"{name}.{field}"]
        tensors |= disk_fields(name, layer.spec, layer.fields)
    return tensors | {name: tensors[name].view(FOLDED_DTYPE) for name in folded_tensor_names(model)}


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of the model's state, grouped by the tensor that they share."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


def weight_file_names(library: str, variant: str | None) -> tuple[str, str]:
    """The single file's name and the shard index's, as the model's library spells them."""
    stem = "model" if library == "transformers" else "diffusion_pytorch_model"
    tag = f".{variant}" if variant else ""
    return f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json"
