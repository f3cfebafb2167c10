"""Text encoders as llama.cpp's converter writes them. The `gguf` package has the names; dqc undoes the other changes.

A model that also sees pictures has its vision tower in a second file, whose name contains "mmproj".
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.foreign.gguf import architecture_of, read_gguf
from dqc.checkpoint.foreign.lookalikes import MisfitError
from dqc.checkpoint.foreign.weights import Dequantized, Tensors
from dqc.checkpoint.layout import tied_names
from dqc.checkpoint.lazy_tensors import Computed, Run, mapped, splice
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor, some_names
from dqc.models import classes

EMBEDDING, PATCH_KERNEL = "token_embd.weight", "v.patch_embd.weight"
# Gemma 3's embedding is padded to a multiple of this, with rows that no token has. llama.cpp cuts those off.
VOCABULARY_PADDING = 128
# What an encoder leaves out of its model, what the model computes, and a copy of one of the embedding's rows.
_UNUSED = re.compile(r"dec\..*|output\.weight|rope_freqs\.weight|v\.token_embd\.img_break")
_LANGUAGE_WRAPPERS = re.compile(r"^(model\.)?(language_model\.)?(?=layers|norm|embed_tokens)")
_VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
# From a vision tower's names in transformers to those that the `gguf` package knows, applied in turn.
_VISION_RESPELLINGS = {
    r"^model\.": "",
    r"^vision_tower\.(?=embeddings|encoder|post_layernorm)": "vision_tower.vision_model.",
    r"projection_weight$": "projection.weight",
    r"^visual\.merger\.norm": "visual.merger.ln_q",
    r"^visual\.merger\.linear_fc1": "visual.merger.mlp.0",
    r"^visual\.merger\.linear_fc2": "visual.merger.mlp.2",
}


@dataclass(frozen=True)
class Architecture:
    # The member of `gguf.MODEL_ARCH` that has its tensors' names.
    table: str
    # transformers' `model_type`, of the whole model or of its language model, as a regular expression.
    model_types: str
    # The rows of Q and K that one rotary angle turns lie side by side, and not in each half of a head.
    pairs_rotary_rows: bool = False
    # Norms hold their whole gain, and not its difference from 1.
    offsets_norms: bool = False


ARCHITECTURES = {
    **dict.fromkeys(("t5", "t5encoder"), Architecture("T5", "(u?m)?t5")),
    **dict.fromkeys(
        ("llama", "mistral3", "smollm3"),
        Architecture("LLAMA", "llama|mistral|ministral3?|smollm3", pairs_rotary_rows=True),
    ),
    **dict.fromkeys(("qwen2", "qwen2vl"), Architecture("QWEN2", "qwen2((_5)?_vl(_text)?)?")),
    **dict.fromkeys(("qwen3", "qwen3vl"), Architecture("QWEN3", "qwen3(_vl(_text)?)?")),
    "gemma": Architecture("GEMMA", "gemma", offsets_norms=True),
    "gemma2": Architecture("GEMMA2", "gemma2", offsets_norms=True),
    "gemma3": Architecture("GEMMA3", "gemma3_text", offsets_norms=True),
}


def with_model_names(tensors: Tensors, model: Any) -> tuple[Tensors, list[str]]:
    """The tensors as `model` holds them, and notes for people. Those of any other kind of file stay as they are."""
    if EMBEDDING not in tensors or tensors[EMBEDDING].path.suffix.lower() != ".gguf":
        return tensors, []
    path = tensors[EMBEDDING].path
    architecture = _architecture(path, model)
    named = _language_model(tensors, model, architecture)
    if not any(map(_VISION.match, model.state_dict())):
        return named, []
    tower_path, tower = _vision_tower_beside(path, model)
    return named | tower, [f"{path.name}: the vision tower is read from {tower_path.name}."]


def _architecture(path: Path, model: Any) -> Architecture:
    name = architecture_of(path)
    if (architecture := ARCHITECTURES.get(name)) is None:
        raise MisfitError(
            f"{path} is a language model of llama.cpp's architecture {name!r}, and dqc reads only: "
            f"{', '.join(ARCHITECTURES)}. Use the model's safetensors."
        )
    is_text_model = classes.library_of(type(model)) == "transformers"
    if not is_text_model or not re.fullmatch(architecture.model_types, _text_config(model).model_type):
        raise MisfitError(
            f"{path} is a text encoder of llama.cpp's architecture {name}, and no {type(model).__name__}. Name a "
            "pipeline that has such an encoder with --config (config=).",
            is_other_kind=True,
        )
    return architecture


def _text_config(model: Any) -> Any:
    return getattr(model.config, "text_config", model.config)


def _language_model(tensors: Tensors, model: Any, architecture: Architecture) -> Tensors:
    config = _text_config(model)
    name_in_file = _table(architecture.table, config.num_hidden_layers)
    file, named = _File(tensors, model), {}
    for names in tied_names(model):
        if _VISION.match(name := names[0]):
            continue
        spellings = (name_in_file(_LANGUAGE_WRAPPERS.sub("model.", alias)) for alias in names)
        # A tied weight is the embedding, whichever of its names comes first.
        stored = min(filter(None, spellings), key=lambda spelling: spelling != EMBEDDING, default=name)
        tensor = file.take(stored)
        if architecture.pairs_rotary_rows and (projection := re.search(r"\.attn_([qk])\.", stored)):
            heads = config.num_attention_heads if projection[1] == "q" else config.num_key_value_heads
            tensor = _with_rotary_halves(file.checked(name, tensor), heads)
        if architecture.offsets_norms and stored.endswith("norm.weight"):
            tensor = _less_one(tensor)
        if architecture.table == "GEMMA3" and stored == EMBEDDING:
            tensor = _with_padded_vocabulary(tensor, config.vocab_size)
        named[name] = file.checked(name, tensor)
    file.require_all_used()
    return named


def _vision_tower_beside(path: Path, model: Any) -> tuple[Path, Tensors]:
    """The one that fits. If several do, the one whose name has the model's."""
    towers, problems = {}, []
    for other in sorted(path.parent.iterdir()):
        if "mmproj" in other.stem.lower() and other.suffix.lower() == ".gguf":
            try:
                towers[other] = _vision_tower(read_gguf(other), model)
            except MisfitError:
                problems.append(f" {other.name} is another model's.")
    if not towers:
        raise MisfitError(
            f"{path} holds only the language model of a {type(model).__name__}. Its vision tower is published with it, "
            f"in a .gguf file with mmproj in its name: put that in the same folder.{''.join(problems)}"
        )
    model_name = re.sub(r"[-_.](ud-)?(i?q\d|b?f16|f32).*", "", path.stem.lower())
    chosen, *others = [other for other in towers if model_name in other.stem.lower()] or list(towers)
    if others:
        raise MisfitError(
            f"Both {chosen.name} and {others[0].name} could be the vision tower of {path}. Keep one in that folder."
        )
    return chosen, towers[chosen]


def _vision_tower(tensors: Tensors, model: Any) -> Tensors:
    config = model.config.vision_config
    layers = getattr(config, "depth", None) or config.num_hidden_layers
    name_in_file = _table("MMPROJ", max(layers, 3))  # It numbers the projector's layers, up to 2, as it does blocks.
    file, named = _File(dict(_as_written_today(tensors)), model), {}
    for name in filter(_VISION.match, model.state_dict()):
        spelling = name
        for pattern, other in _VISION_RESPELLINGS.items():
            spelling = re.sub(pattern, other, spelling)
        if merger := re.search(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
            stored = f"v.deepstack.{config.deepstack_visual_indexes[int(merger[1])]}.{merger[2]}"
        else:
            stored = name_in_file(spelling) or name
        if ".attn_qkv." in stored and stored not in file.tensors:
            tensor = _joined([file.take(stored.replace("qkv", letter)) for letter in "qkv"])
        elif stored == PATCH_KERNEL and f"{stored}.1" in file.tensors:
            tensor = _over_time([file.take(stored), file.take(f"{stored}.1")])
        else:
            tensor = file.take(stored)
        named[name] = file.checked(name, tensor)
        if config.model_type == "pixtral" and re.search(r"\.attn_[qk]\.", stored):
            named[name] = _with_rotary_halves(tensor, config.num_attention_heads)
        if stored == "mm.soft_emb_norm.weight":
            named[name] = _less_one(tensor)
    file.require_all_used()
    return named


def _as_written_today(tensors: Tensors) -> Iterator[tuple[str, ReadableTensor]]:
    """Early converters gave a vision tower's two feed-forward layers each other's names. The first one widens."""
    first = tensors.get("v.blk.0.ffn_up.weight")
    is_swapped = first is not None and len(first.shape) == 2 and first.shape[0] < first.shape[1]
    other_name = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if is_swapped else {}
    for name, tensor in tensors.items():
        yield ".".join(other_name.get(word, word) for word in name.split(".")), tensor


def _table(architecture: str, layers: int) -> Callable[[str], str | None]:
    import gguf

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], layers)
    return lambda name: table.get_name(name, try_suffixes=(".weight", ".bias"))


class _File:
    """Accounts for a file's tensors as a model takes them."""

    def __init__(self, tensors: Tensors, model: Any) -> None:
        self.tensors, self._unused = tensors, set(tensors)
        self._state, self._class_name = model.state_dict(), type(model).__name__

    def take(self, name: str) -> ReadableTensor:
        if name not in self.tensors:
            raise self._misfit(f"it lacks {name}")
        self._unused.discard(name)
        return self.tensors[name]

    def checked(self, name: str, tensor: ReadableTensor) -> ReadableTensor:
        if tensor.shape != (wanted := self._state[name].shape):
            raise self._misfit(f"{name} is {list(tensor.shape)}, not {list(wanted)}")
        return tensor

    def require_all_used(self) -> None:
        if surplus := sorted(name for name in self._unused if not _UNUSED.fullmatch(name)):
            raise self._misfit(f"it also holds {some_names(surplus)}")

    def _misfit(self, problem: str) -> MisfitError:
        path = next((tensor.path for tensor in self.tensors.values()), "An empty file")
        return MisfitError(
            f"{path} is not the {self._class_name} that the config describes: {problem}. Name the pipeline that it is "
            "for with --config (config=)."
        )


def _with_rotary_halves(tensor: ReadableTensor, heads: int) -> ReadableTensor:
    size = tensor.shape[0] // heads

    def compute(start: int, stop: int) -> Tensor:
        first = start - start % size
        pairs = tensor.rows(first, stop + -stop % size).unflatten(0, (-1, size // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)[start - first : stop - first]

    return _in_format_of(tensor, Computed(tensor.path, tensor.dtype, tensor.shape, compute))


def _less_one(gains: ReadableTensor) -> ReadableTensor:
    return mapped(gains, lambda values: values.float() - 1, torch.float32, gains.shape)


def _with_padded_vocabulary(embedding: ReadableTensor, tokens: int) -> ReadableTensor:
    if len(embedding.shape) != 2 or not 0 < (absent := tokens - embedding.shape[0]) < VOCABULARY_PADDING:
        return embedding
    zeros = torch.zeros((), dtype=embedding.dtype).expand(absent, embedding.shape[1])
    return _joined([embedding, HeldTensor.of(embedding.path, zeros)])


def _joined(parts: list[ReadableTensor]) -> ReadableTensor:
    """Row after row. Parts that do not agree give a shape that fits no layer."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    if any(part.shape[1:] != shape[1:] for part in parts):
        return parts[0]
    if len({part.dtype for part in parts}) > 1:
        parts = [mapped(part, Tensor.float, torch.float32, part.shape) for part in parts]
    return _in_format_of(parts[0], splice([Run(part, 0, part.numel) for part in parts], shape))


def _over_time(frames: list[ReadableTensor]) -> ReadableTensor:
    """A 3-D kernel, which the file holds as a 2-D one for each frame."""
    first = frames[0]
    if any(frame.shape != first.shape for frame in frames):
        return first

    def compute(start: int, stop: int) -> Tensor:
        return torch.stack([frame.whole()[start:stop].float() for frame in frames], dim=2)

    return Computed(first.path, torch.float32, (*first.shape[:2], len(frames), *first.shape[2:]), compute)


def _in_format_of(source: ReadableTensor, values: ReadableTensor) -> ReadableTensor:
    """So that the plan still counts it among the dequantized weights."""
    return replace(source, shape=values.shape, values=values) if isinstance(source, Dequantized) else values
