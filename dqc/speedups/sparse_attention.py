"""`sparse_attention`: in long self-attention, compute the blocks that matter, and summarize the others."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dqc.backends.attention import kernel_label
from dqc.backends.attention.problem import SPARSE
from dqc.backends.attention.sparse import LEAST_TOKENS
from dqc.errors import DqcError, suggest
from dqc.models.components import is_denoiser
from dqc.models.patterns import Patterns
from dqc.models.request import MAX_STEP
from dqc.models.roles import Role
from dqc.models.structure import attention_layers
from dqc.models.tokens import EVERY_TOKEN, Layout, layout_of
from dqc.plan import LayerPlan
from dqc.speedups.base import Speedup
from dqc.speedups.sparse_calls import CallReader
from dqc.speedups.takeover import attention_dtype, require_unwrapped, set_attention, taken_attentions

# A share alone, or a share with those of DEFAULTS' keys that depart from it.
Setting = float | dict[str, Any]
# The share, all of DEFAULTS' keys, and the names of the sparse layers.
State = dict[str, Any]
DEFAULTS = {"exact_steps": 0, "all_tokens": False}
# Summaries, scoring and each row's own block take about this much at 4,096 tokens.
LEAST_SHARE = 0.05
# What most denoisers make one token of, and the size that most pipelines make when none is named.
TOKEN_SIDE, TOKEN_FRAMES, USUAL_SIDE = 16, 4, 1024
_READER = "_sparse_attention"


class SparseAttention(Speedup):
    key = "sparse_attention"

    def parse(self, given: Any) -> Setting | None:
        if not isinstance(given, Mapping):
            return _parse_share(given)
        keys = _parse_keys(given)
        share = _parse_share(keys.pop("share"))
        options = {name: value for name, value in keys.items() if value != DEFAULTS[name]}
        return {"share": share, **options} if share and options else share

    def state_for(self, setting: Setting, component: str, model: nn.Module, ignore: Patterns) -> State:
        if not is_denoiser(component, model):
            raise DqcError(f"sparse_attention is for denoisers, and {component} is none. Remove it there.")
        options = _in_full(setting)
        layers = _layout(model, options).layers_of(model)
        if not (chosen := [name for name in layers if not ignore.matching(component, name)]):
            why = (
                f"`ignore` covers all {len(layers)} of its self-attention layers" if layers else "its blocks have none"
            )
            raise DqcError(
                f"{component or 'The model'} gets no sparse attention: {why}. "
                "Remove `sparse_attention`, or narrow `ignore`."
            )
        require_unwrapped(layers, chosen)
        return options | {"layers": chosen}

    def parse_state(self, stored: Any) -> State:
        options = dict(stored) if isinstance(stored, Mapping) else {}
        layers = options.pop("layers", None)
        with suppress(DqcError):
            is_list = isinstance(layers, list) and all(isinstance(name, str) for name in layers)
            if layers and is_list and (setting := self.parse(options)):
                return _in_full(setting) | {"layers": layers}
        raise DqcError(
            f"The checkpoint's sparse_attention is {stored!r:.80}, which this dqc does not know. Upgrade dqc."
        )

    def apply(self, model: nn.Module, state: State | None) -> None:
        layout = _layout(model, state) if state else None
        layers, chosen = layout.layers_of(model) if layout else {}, set(state["layers"] if state else ())
        if unknown := chosen - layers.keys():
            raise DqcError(
                f"The checkpoint makes the attention {min(unknown)} sparse, but {type(model).__name__} has no such "
                "self-attention. Restore its config.json, or quantize the model again with this diffusers."
            )
        for name, layer in (layers | taken_attentions(model)).items():
            set_attention(layer, is_sparse=name in chosen)
        if state:
            vars(model)[_READER] = vars(model).get(_READER) or CallReader(model)
            vars(model)[_READER].set(layout, state["share"], state["exact_steps"])
        elif reader := vars(model).get(_READER):
            reader.set(None)

    def state_of(self, model: nn.Module) -> State | None:
        if (reader := vars(model).get(_READER)) is None or reader.layout is None:
            return None
        layers = [name for name, layer in taken_attentions(model).items() if layer.is_attention_sparse]
        options = {"exact_steps": reader.exact_steps, "all_tokens": reader.layout == EVERY_TOKEN}
        return {"share": reader.share, **options, "layers": layers}

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> list[Setting]:
        """The fastest first. The first steps settle what the picture shows, so an error there grows most."""
        if _likely_tokens(arguments) < LEAST_TOKENS:
            return []
        exact_steps = max(steps // 5, 1)
        guarded: list[Setting] = [{"share": share, "exact_steps": exact_steps} for share in (0.25, 0.5)]
        return [0.25, *guarded] if steps > 1 else [0.25, 0.5]

    def layers(self, model: nn.Module) -> Collection[str]:
        layout = layout_of(model)
        return attention_layers(model) | (layout.layers_of(model) if layout else {})

    def rows(self, component: str, model: nn.Module, device: torch.device) -> Iterator[LayerPlan]:
        kernel, why = kernel_label(SPARSE, attention_dtype(model), device), "the recipe sets sparse_attention"
        for name, layer in taken_attentions(model).items():
            if layer.is_attention_sparse:
                yield LayerPlan(component, name, (), None, kernel, 0, 0, why, Role.ATTENTION, attention=SPARSE)

    def note(self, component: str, state: State, device: torch.device) -> str:
        start = f", from step {state['exact_steps']} on" if state["exact_steps"] else ""
        return (
            f"{component or 'The model'} does {100 * state['share']:g}% of the work of attention within the picture, "
            f"where there are {LEAST_TOKENS:,} tokens or more{start}."
        )

    def label(self, setting: Setting) -> str:
        options = _in_full(setting)
        start = f" from step {options['exact_steps']}" if options["exact_steps"] else ""
        return f"{100 * options['share']:g}% sparse attention{start}"


def _in_full(setting: Setting) -> dict[str, Any]:
    return {"share": None, **DEFAULTS} | (setting if isinstance(setting, dict) else {"share": setting})


def _layout(model: nn.Module, options: Mapping[str, Any]) -> Layout:
    if layout := EVERY_TOKEN if options["all_tokens"] else layout_of(model):
        return layout
    raise DqcError(
        f"dqc does not know which of {type(model).__name__}'s tokens are text, sound or conditioning, which "
        "sparse_attention must keep exact. If its self-attention has none, write {share: 0.25, all_tokens: true}."
    )


def _parse_share(given: Any) -> float | None:
    """None if all the work is done. Text is read as a flag gives it: 0.25, 25% or none."""
    share = given
    if isinstance(given, str):
        word = given.strip().lower().replace(",", ".")
        with suppress(ValueError):
            share = None if word == "none" else float(word[:-1]) / 100 if word.endswith("%") else float(word)
    if share is None or share is False:
        return None
    if type(share) not in (int, float) or not LEAST_SHARE <= share <= 1:
        raise DqcError(
            f"sparse_attention cannot be {given!r:.80}. Write the share of attention's work to do, from {LEAST_SHARE} "
            "to 1, such as 0.25; or {share: 0.25, exact_steps: 4}; or none."
        )
    return None if share == 1 else float(share)


def _parse_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    known = ["share", *DEFAULTS]
    for key, value in given.items():
        name = str(key).strip().lower().replace("-", "_").replace(" ", "_")
        if name not in known:
            raise DqcError(f"sparse_attention has no key {key!r:.80}.{suggest(name, known)} Known: {', '.join(known)}.")
        if name in keys:
            raise DqcError(f"sparse_attention has the key {name!r} twice. Keep one.")
        keys[name] = value
    keys = DEFAULTS | {name: value for name, value in keys.items() if value is not None}
    if "share" not in keys:
        raise DqcError("sparse_attention has no share. Add one, such as share: 0.25.")
    if type(steps := keys["exact_steps"]) is not int or not 0 <= steps <= MAX_STEP:
        raise DqcError(f"exact_steps cannot be {steps!r:.80}. Write how many of the first steps stay exact, such as 4.")
    if type(keys["all_tokens"]) is not bool:
        raise DqcError(f"all_tokens cannot be {keys['all_tokens']!r:.80}. Write true or false.")
    return keys


def _likely_tokens(arguments: Mapping[str, Any]) -> int:
    """In the picture, before any model has run. Too many costs `tune` only a timing."""
    height, width = (arguments.get(name) or USUAL_SIDE for name in ("height", "width"))
    frames = 1 + ((arguments.get("num_frames") or 1) - 1) // TOKEN_FRAMES
    return frames * (height // TOKEN_SIDE) * (width // TOKEN_SIDE)
