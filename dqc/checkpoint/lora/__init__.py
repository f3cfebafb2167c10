"""Merge LoRAs into weights as those are read, before they are quantized."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint import classes
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import ReadableTensor, read_header
from dqc.errors import DqcError, first_line
from dqc.io.text import StrPath
from dqc.planning import structure

# "FILE" or "FILE:SCALE", several of those, or file -> scale.
Loras = StrPath | Sequence[StrPath] | Mapping[StrPath, float]
# (up, down) pairs, each adding up @ down to a tensor seen as a matrix.
Factors = list[tuple[Tensor, Tensor]]
# Component -> tensor -> its factors.
ModelChanges = dict[str, Factors]
Changes = dict[str, ModelChanges]


@dataclass(frozen=True)
class MergedTensor(ReadableTensor):
    """In FP32, since rounding the sum to BF16 would erase a weak LoRA."""

    base: ReadableTensor
    pairs: Factors

    def read(self, start: int, stop: int) -> Tensor:
        columns = self.numel // self.shape[0]
        rows = slice(start // columns, -(-stop // columns))
        change = sum(up[rows] @ down for up, down in self.pairs)
        return self.base.read(start, stop).float() + torch.as_tensor(change).view(-1)[start % columns :][: stop - start]


def with_loras(tensors: Mapping[str, ReadableTensor], changes: ModelChanges | None) -> dict[str, ReadableTensor]:
    """A model's tensors by their current names, with a `MergedTensor` for each that the LoRAs change."""
    merged = dict(tensors)
    for name, pairs in (changes or {}).items():
        if name not in merged:
            raise DqcError(f"The LoRA changes {name}, which the model lacks. Load it with load_lora_weights instead.")
        merged[name] = MergedTensor(merged[name].path, torch.float32, merged[name].shape, merged[name], pairs)
    return merged


def read_changes(loras: Loras | None, source: Source) -> Changes:
    changes: Changes = {}
    for path, scale in files_and_scales(loras):
        for component, name, up, down in _factors(path, source):
            if source.models[component].quantization:
                raise DqcError(
                    f"{source.location.name} is already quantized, so merging {path.name} would round twice. Merge "
                    "it into the original model, or keep it as an adapter with load_lora_weights."
                )
            changes.setdefault(component, {}).setdefault(name, []).append((up * scale, down))
    return changes


def files_and_scales(loras: Loras | None) -> Iterator[tuple[Path, float]]:
    for given in [loras] if isinstance(loras, str | os.PathLike) else loras or ():
        file, text = str(given), str(loras[given]) if isinstance(loras, Mapping) else "1"
        if ":" in file and not os.path.exists(file):
            file, _, text = file.rpartition(":")
        try:
            scale = float(text)
        except ValueError:
            scale = math.nan
        if not math.isfinite(scale):
            raise DqcError(f"The LoRA {given} has no usable scale. Write FILE or FILE:0.8.")
        if not (path := Path(file).expanduser()).is_file() or path.suffix.lower() != ".safetensors":
            raise DqcError(f"The LoRA {file} is not a .safetensors file here. Download it, and name the file.")
        yield path, scale


def _factors(path: Path, source: Source) -> list[tuple[str, str, Tensor, Tensor]]:
    """diffusers and peft know every trainer's key names and alphas, so they load it, into models with no weights."""
    if find_spec("peft") is None:
        raise DqcError("Merging a LoRA needs peft. Run: pip install peft")
    stored = read_header(path)
    models = {name: _hollow(model.model_class, model.config) for name, model in source.models.items()}
    try:
        _load_adapter(path, source, models, list(stored))
    except Exception as error:  # Their converters raise anything at a LoRA for another model.
        raise DqcError(f"{path} does not load into this model ({first_line(error)}). Is it for another one?") from error
    factors = [
        (component, *factor)
        for component, model in models.items()
        for name, layer in model.named_modules()
        if getattr(layer, "lora_A", None)
        for factor in _layer_factors(path, name, layer)
    ]
    # diffusers only warns of keys that it cannot place. Splitting a fused layer repeats values, but never drops any.
    used = sum(up.numel() + down.numel() * name.endswith("weight") for _, name, up, down in factors)
    if not factors or used < sum(tensor.numel for tensor in stored.values() if tensor.numel > 1):
        raise DqcError(
            f"Not all of {path} fits this model's layers, so merging it would drop a part. Is it for another model? "
            "If not, load it as an adapter with load_lora_weights."
        )
    return factors


def _hollow(model_class: Any, config: dict[str, Any]) -> nn.Module:
    """Not on `meta`, where peft would put the adapters too: each parameter is one zero, broadcast."""
    model = classes.build_on_meta(model_class, config)
    for module in model.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(torch.zeros(()).expand(blank.shape), requires_grad=False))
    return model


def _load_adapter(path: Path, source: Source, models: dict[str, Any], keys: list[str]) -> None:
    where: dict[str, Any] = {"weight_name": path.name, "use_safetensors": True, "local_files_only": True}
    if source.pipeline_index is None:
        prefix = next((name for name in ("transformer", "unet") if any(k.startswith(f"{name}.") for k in keys)), None)
        models[structure.ALONE].load_lora_adapter(str(path.parent), prefix=prefix, **where)
        return
    pipeline_class = classes.find_class("diffusers", source.pipeline_index["_class_name"])
    parameters = inspect.signature(pipeline_class).parameters.values()
    absent = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    pipeline_class(**absent | models).load_lora_weights(str(path.parent), **where)


def _layer_factors(path: Path, name: str, layer: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    for adapter, scale in layer.scaling.items():
        if layer.use_dora.get(adapter):
            raise DqcError(f"{path} is a DoRA, which is not a plain sum. Load it as an adapter with load_lora_weights.")
        up, down = layer.lora_B[adapter], layer.lora_A[adapter]
        yield f"{name}.weight", up.weight.detach().flatten(1).float() * scale, down.weight.detach().flatten(1).float()
        if up.bias is not None:
            yield f"{name}.bias", up.bias.detach()[:, None].float() * scale, torch.ones(1, 1)
