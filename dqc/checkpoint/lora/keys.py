"""A LoRA file's keys, in any trainer's spelling. A key is a prefix, a layer's name and a suffix."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch

from dqc.checkpoint.maker_names import Rows
from dqc.checkpoint.tensor_files import ReadableTensor


class Kind(Enum):
    """What a prefix says of its model, where it does not name a component."""

    DENOISER = "denoiser"
    CLIP = "CLIP text encoder"
    T5 = "T5 text encoder"
    TEXT_ENCODER = "text encoder"


# A file's part for one model: a kind of model, or a component's name.
Part = Kind | str

_PEFT_WRAPPER = r"(?:base_model\.model\.)?"
_PREFIXES: dict[str, Part] = {
    r"lora_te1?_": "text_encoder",
    r"lora_te2_|text_encoders\.clip_g\.transformer\.": "text_encoder_2",
    r"lora_te3_|text_encoders\.\w*t5\w*\.transformer\.": Kind.T5,
    r"lora_te4_": "text_encoder_4",
    r"text_encoders\.clip_\w+\.transformer\.": Kind.CLIP,
    r"text_encoders\.\w+\.transformer\.": Kind.TEXT_ENCODER,
    # diffusers saves a LoRA for either of two denoisers under "transformer", so that names neither.
    r"(transformer|unet|(model\.)?diffusion_model|pipe\.dit)\.|(lora_unet|lora_transformer|lycoris)_": Kind.DENOISER,
}
_USUAL_COMPONENTS = r"text_encoder(_\d)?|transformer_(\d|ref)|vae"
# peft leaves the adapter's name, such as "default", in a state dict that was saved raw.
_ADAPTER = r"(\.[\w-]+)?"
# Where peft keeps a layer whose own tensors were trained.
_PEFT_HOLDER = rf"(\.base_layer|\.modules_to_save{_ADAPTER})?"
# Suffix -> the tensor's role. The first that matches counts.
_SUFFIXES = {
    r"([._]lora(\.down\.weight)?)?\.(lora_)?alpha": "alpha",
    rf"\.lora_B{_ADAPTER}\.bias|\.lora_up\.bias": "up_bias",
    rf"\.lora_A{_ADAPTER}(\.weight)?|(\.lora_|[._]lora(_linear_layer)?\.|(?<=_lora\d)\.)down\.weight": "down",
    rf"\.lora_B{_ADAPTER}(\.weight)?|(\.lora_|[._]lora(_linear_layer)?\.|(?<=_lora\d)\.)up\.weight": "up",
    r"\.lora_mid\.weight": "mid",
    rf"\.lora_embedding_A{_ADAPTER}": "embedding_down",
    rf"\.lora_embedding_B{_ADAPTER}": "embedding_up",
    r"\.dora_scale": "dora_scale",
    rf"\.(lora_magnitude_vector{_ADAPTER}(\.weight)?|magnitude)": "magnitude",
    **{rf"\.{role}{_ADAPTER}": role for role in ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_t2")},
    **{rf"\.{role}{_ADAPTER}": role for role in ("lokr_w2", "lokr_w2_a", "lokr_w2_b")},
    **{rf"\.hada_{role}{_ADAPTER}": f"hada_{role}" for role in ("w1_a", "w1_b", "t1", "w2_a", "w2_b", "t2")},
    r"\.(diff|w_norm)": "diff",
    r"\.(diff_b|b_norm)": "diff_bias",
    rf"{_PEFT_HOLDER}\.(weight|scale|set_weight)|(?<=scale_shift_table)": "weight",
    rf"{_PEFT_HOLDER}\.bias": "bias",
}
_ROLES = {re.compile(rf"(?:{suffix})$"): role for suffix, role in _SUFFIXES.items()}
# Textual inversion embeddings that some trainers pack beside a LoRA. They are new tokens, and change no weight.
_TOKEN_EMBEDDING = re.compile(r"bundle_emb\..*|emb_params|clip_[lg]|t5(xxl)?")


class Entry(NamedTuple):
    key: str
    tensor: ReadableTensor


@dataclass(frozen=True)
class Layer:
    """The tensors that a file holds for one layer, by role."""

    part: Part
    prefix: str
    # As the file spells it, with dots or underscores.
    name: str
    entries: dict[str, Entry] = field(default_factory=dict)
    # Where diffusers' converter put it, for a name that dqc does not know. These are layers' names, not tensors'.
    converted: tuple[Rows, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [entry.key for entry in self.entries.values()]


class Contents(NamedTuple):
    layers: list[Layer]
    token_embeddings: list[str]
    # Key -> why it cannot be merged.
    problems: dict[str, str]


def group_keys(tensors: Mapping[str, ReadableTensor], components: Iterable[str]) -> Contents:
    named = re.compile(rf"({'|'.join([_USUAL_COMPONENTS, *map(re.escape, filter(None, components))])})\.")
    layers: dict[tuple[Part, str], Layer] = {}
    embeddings, problems = [], {}
    for key, tensor in tensors.items():
        spelled = re.sub(r"\.diff_m$", ".modulation.diff", key)  # LightX2V's name for Wan's modulation.
        if ".original_module." in key:  # peft's copy of a layer that it trained whole. Nothing runs it.
            continue
        if _TOKEN_EMBEDDING.fullmatch(key):
            embeddings.append(key)
        elif found := next(((m, role) for suffix, role in _ROLES.items() if (m := suffix.search(spelled))), None):
            match, role = found
            part, prefix, name = _split_prefix(spelled[: match.start()], named)
            layer = layers.setdefault((part, flattened(name)), Layer(part, prefix, name))
            first = layer.entries.setdefault(role, Entry(key, tensor))
            if first.key != key and not _are_equal(first.tensor, tensor):
                problems[key] = f"it differs from {first.key}, which stands for the same tensor"
        else:
            problems[key] = "it is no part of a LoRA, LoCon, LoHa, LoKr, DoRA or weight difference"
    return Contents(list(layers.values()), embeddings, problems)


def flattened(name: str) -> str:
    """kohya's spelling, from which the dots cannot be told. So names are compared in it."""
    return re.sub(r"[._]+", "_", name).strip("_")


def _split_prefix(stem: str, named: re.Pattern[str]) -> tuple[Part, str, str]:
    stem = re.sub(f"^{_PEFT_WRAPPER}", "", stem)
    match = named.match(stem)
    part: Part = match[1] if match else Kind.DENOISER
    for pattern, meaning in _PREFIXES.items():
        if known := re.match(pattern, stem):
            match, part = known, meaning
            break
    prefix = match[0] if match else ""
    return part, prefix, re.sub(f"^{_PEFT_WRAPPER}", "", stem.removeprefix(prefix))


def _are_equal(one: ReadableTensor, other: ReadableTensor) -> bool:
    return torch.equal(one.whole().float(), other.whole().float())
