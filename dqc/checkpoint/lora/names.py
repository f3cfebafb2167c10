"""Which rows of which tensors a LoRA's layer stands for, whether it has diffusers' name or the maker's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from dqc.checkpoint.layout import tied_names
from dqc.checkpoint.lora.keys import Layer, flattened
from dqc.checkpoint.lora.matrices import MisfitError, matrix_shape
from dqc.checkpoint.lora.updates import Update
from dqc.checkpoint.maker_names import Rows, family_of, matches, spellings
from dqc.models import classes
from dqc.models.fusions import FUSED_IN_DIFFUSERS

# Other spellings of flattened names, applied in turn when the name itself is unknown.
_RESPELLINGS = {
    # XLabs keeps its factors in attention processors.
    r"processor_(qkv|proj)_lora1$": r"img_attn_\1",
    r"processor_(qkv|proj)_lora2$": r"txt_attn_\1",
    r"^(single_blocks_\d+)_processor_qkv$": r"\1_linear1_qkv",
    r"^(single_blocks_\d+)_processor_proj$": r"\1_linear2",
    # So did diffusers, before it used peft.
    r"_processor_": "_",
    r"self_attn_to_(q|k|v|out)$": r"self_attn_\1_proj",
    r"_to_out$": "_to_out_0",
    # Ideogram 4's trainers name the first of its two denoisers.
    r"^conditional_transformer_": "",
    # An exporter stripped the letters of "transformer." from the left, and not the prefix.
    r"^sformer_blocks": "transformer_blocks",
}
# transformers has wrapped and unwrapped its text models from release to release.
_TEXT_WRAPPERS = re.compile(r"^((text_|language_)?model_)+")
# FLUX.1's Fill and Control models append channels to the input, which a LoRA for the plain model leaves alone.
_WIDENED = {"FluxTransformer2DModel": "x_embedder.weight"}


class ModelNames:
    def __init__(self, model: nn.Module) -> None:
        self._class_name = type(model).__name__
        self._is_text_model = classes.library_of(type(model)) == "transformers"
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        own = {
            name: [Rows(names[0], 0, matrix_shape(self._shapes[name])[0])]
            for names in tied_names(model)
            for name in names
        }
        self.row_count = sum(matrix_shape(shape)[0] for shape in self._shapes.values())
        # diffusers' gated layers have the gate's rows second.
        self._gated = {f"{name}.proj" for name, module in model.named_modules() if type(module).__name__ == "SwiGLU"}
        makers = {name: rows for table in spellings(model) for name, rows in table.items()}
        self.knows_makers_names = bool(makers)
        known = dict(_fusions(own)) | dict(_attention_of_single_blocks(makers)) | makers | own
        self._rows = {self._key(re.sub(r"_norm\.scale$", "_norm.weight", name)): rows for name, rows in known.items()}
        self._rows |= {self._key(name): rows for name, rows in known.items()}
        self._interleaved = {self._key(name): rows for name, rows in _head_by_head(model, makers)}

    def has(self, layer: Layer) -> bool:
        return bool(self._find(layer, "weight"))

    def place(self, layer: Layer, update: Update) -> tuple[Update, list[Rows]]:
        """The rows that the update's own rows stand for, in order. Raises `MisfitError`."""
        if not (targets := self._find(layer, update.field)):
            lacks = f"no {update.field} there" if self.has(layer) else "no such layer"
            raise MisfitError(f"{self._class_name} has {lacks}")
        shape = self._shapes[targets[0].name]
        height, width = sum(rows.stop - rows.start for rows in targets), matrix_shape(shape)[1]
        if targets[0].name == _WIDENED.get(self._class_name) and update.values.width < width and not update.replaces:
            update = replace(update, values=update.values.padded(width))
        if update.values.shape != [height, width]:
            raise MisfitError(f"it is {update.values.shape}, and the model's {update.field} is {[height, width]}")
        if update.magnitudes:
            count = update.magnitudes.values.height * update.magnitudes.values.width
            if (count,) != (shape[1:2] if update.magnitudes.of_inputs else (height,)):
                raise MisfitError(f"it has {count} DoRA magnitudes, and the model's weight is {[height, width]}")
        return update, self._in_gate_order(layer, update, targets)

    def _in_gate_order(self, layer: Layer, update: Update, targets: list[Rows]) -> list[Rows]:
        name = targets[0].name
        if update.is_gate_first and not self._gated:
            raise MisfitError(f"its header says swiglu_gate_first, and dqc knows no such layer in {self._class_name}")
        if update.is_gate_first is None or name.rpartition(".")[0] not in self._gated:
            return targets
        # The maker's name implies the gate first, and the rows have been placed so.
        if flattened(name) != flattened(f"{layer.name}.{update.field}"):
            if not update.is_gate_first:
                raise MisfitError("its name says that the gate's rows come first, and its header says otherwise")
            return targets
        half = self._shapes[name][0] // 2
        return [Rows(name, half, 2 * half), Rows(name, 0, half)] if update.is_gate_first else targets

    def _find(self, layer: Layer, field: str) -> list[Rows]:
        if layer.converted:
            targets = [rows._replace(name=f"{rows.name}.{field}") for rows in layer.converted]
            heights = (matrix_shape(self._shapes.get(name, (0,)))[0] for name in {rows.name for rows in targets})
            return targets if sum(heights) == sum(rows.stop - rows.start for rows in targets) else []
        name = respelled = self._key(layer.name)
        for pattern, other in _RESPELLINGS.items():
            respelled = re.sub(pattern, other, respelled)
        # A parameter such as scale_shift_table belongs to no layer, so it has no suffix.
        suffixes = ("_weight", "_scale", "") if field == "weight" else ("_bias",)
        keys = (stem + suffix for stem in (name, respelled) for suffix in suffixes)
        if (key := next(filter(self._rows.__contains__, keys), None)) is None:
            return []
        # Nothing but peft's adapter name in its keys tells DiffSynth's files from other trainers'.
        if key in self._interleaved and any(".default." in entry_key for entry_key in layer.keys):
            return self._interleaved[key]
        return self._rows[key]

    def _key(self, name: str) -> str:
        return _TEXT_WRAPPERS.sub("", flattened(name)) if self._is_text_model else flattened(name)


def _fusions(own: dict[str, list[Rows]]) -> Iterator[tuple[str, list[Rows]]]:
    """A LoRA may have been trained after `fuse_qkv_projections`."""
    for fused, parts in FUSED_IN_DIFFUSERS.items():
        for name in own:
            members = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
            if f".{parts[0]}." in name and all(member in own for member in members):
                yield name.replace(f".{parts[0]}.", f".{fused}."), [own[member][0] for member in members]


def _head_by_head(model: Any, makers: dict[str, list[Rows]]) -> Iterator[tuple[str, list[Rows]]]:
    family = family_of(type(model))
    for name, parts in makers.items():
        if family and matches(family.interleaved, name):
            size = model.config.attention_head_dim
            starts = range(0, parts[0].stop, size)
            yield name, [Rows(part.name, start, start + size) for start in starts for part in parts]


def _attention_of_single_blocks(makers: dict[str, list[Rows]]) -> Iterator[tuple[str, list[Rows]]]:
    """FLUX.1's linear1 is Q, K, V and an MLP's first layer. XLabs and ComfyUI also address the first three alone."""
    for name, parts in makers.items():
        if ".linear1." in name and len(parts) == 4:
            yield name.replace(".linear1.", ".linear1_qkv."), parts[:3]
