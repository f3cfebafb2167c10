"""Which component each part of a LoRA file goes to. A part is left out only if the user aimed the file elsewhere.

The one exception is Wan 2.1's image branch. LoRAs that were trained there are published for Wan 2.2, which has none.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from dqc.checkpoint.lora.keys import Kind, Layer, Part, flattened
from dqc.checkpoint.lora.matrices import Matrix, MisfitError
from dqc.checkpoint.lora.merging import Change, ModelChanges
from dqc.checkpoint.lora.names import ModelNames
from dqc.checkpoint.lora.reading import Layers, read_lora, refuse
from dqc.checkpoint.lora.request import Lora, Loras, parse_loras
from dqc.checkpoint.maker_names import Rows
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import some_names
from dqc.errors import DqcError, suggest, warn_once
from dqc.models import classes, components
from dqc.models.components import ALONE

# Two spellings of one change may differ by their storage dtype's rounding.
_SAME_CHANGE = 0.02
# In the maker's names and in diffusers', flattened.
_WAN_IMAGE_BRANCH = re.compile(
    r"(img_emb|condition_embedder_image_embedder)_.*"
    r"|blocks_\d+_(cross_attn_(k|v|norm_k)_img|attn2_(add_[kv]_proj|norm_added_k))"
)


@dataclass
class _Placement:
    lora: Lora
    # By the names of `Source.models`.
    changes: dict[str, ModelChanges] = field(default_factory=dict)
    # The same, as people call them: a lone model has no name in its source.
    components: list[str] = field(default_factory=list)
    # The keys for an image branch that their model lacks.
    unused: list[str] = field(default_factory=list)


def read_changes(loras: Loras | None, source: Source) -> dict[str, ModelChanges]:
    """What the LoRAs do to each component. No factor is read until its weight is."""
    changes: defaultdict[str, ModelChanges] = defaultdict(list)
    for placement in _place_all(loras, source):
        for component, own in placement.changes.items():
            changes[component] += own
        if placement.unused:
            warn_once(
                f"{placement.lora.path} also changes Wan 2.1's image branch ({some_names(placement.unused)}), which "
                "this model does not have. The rest is merged."
            )
    return dict(changes)


def describe_loras(loras: Loras | None, source: Source) -> list[dict[str, Any]]:
    """For a checkpoint's or a report's record. SHA-256 is what model hubs list, so the file can be found by it."""
    records = []
    for placement in _place_all(loras, source):
        path, scale = placement.lora.path, placement.lora.scale
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        records.append({"file": path.name, "sha256": digest, "scale": scale, "components": placement.components})
        if placement.lora.alpha is not None:
            records[-1]["alpha"] = placement.lora.alpha
    return records


def _place_all(loras: Loras | None, source: Source) -> list[_Placement]:
    placer = _Placer(source)
    return [placer.place(lora) for lora in parse_loras(loras)]


class _Placer:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.names_of = cache(self._names_of)

    def place(self, lora: Lora) -> _Placement:
        placement, models = _Placement(lora), self._eligible_models(lora)
        parts, embeddings = read_lora(lora, self.source, self.names_of)
        left_out = [f"textual inversion embeddings ({some_names(embeddings)})"] if embeddings else []
        homes = {part: [name for name in models if self._is_home(part, name, models[name], parts)] for part in parts}
        if len(parts) == len(models) == 1 and (lora.component or Kind.DENOISER in parts or not self._lone_name()):
            homes = {part: list(models) for part in parts}  # One part for one model: its prefix no longer matters.
        for part, layers in parts.items():
            if not homes[part]:
                keys = [key for layer, _ in layers for key in layer.keys]
                left_out.append(f"a part for the {_label(part)} ({some_names(keys)})")
                continue
            fits = {name: self._fit(layers, models[name], lora.scale) for name in homes[part]}
            if not (suited := [name for name in fits if not fits[name].problems]):
                nearest = min(fits, key=lambda name: len(fits[name].problems))
                refuse(lora, fits[nearest].problems, nearest)
            chosen, *others = suited
            if others:
                raise DqcError(
                    f"{lora.path.name} fits both {chosen} and {others[0]}, and names neither. Say which it is for: "
                    f"{lora.path.name}@{chosen} or {lora.path.name}@{others[0]}. For both, give it twice."
                )
            self._require_unquantized(lora, models[chosen])
            placement.changes.setdefault(models[chosen], []).extend(fits[chosen].changes)
            placement.unused += fits[chosen].unused
            placement.components = sorted({*placement.components, chosen})
        if not placement.changes:
            raise DqcError(
                f"{lora.path} is for the {' and the '.join(map(_label, parts))}, and would change nothing in "
                f"{', '.join(models)}. Load that model, or aim the file at the component that it is for: FILE@NAME."
            )
        if left_out and not lora.component:
            aimed = " and ".join(f"{lora.path.name}@{name}" for name in placement.components)
            raise DqcError(
                f"{lora.path.name} also holds {' and '.join(left_out)}, which dqc cannot merge into "
                f"{', '.join(models)}. To merge only the rest, aim the file: {aimed}. A text encoder's part needs the "
                "whole pipeline, and embeddings need load_textual_inversion."
            )
        return placement

    def _fit(self, layers: Layers, component: str, strength: float) -> Fit:
        names = self.names_of(component)
        rest = [(layer, updates) for layer, updates in layers if not _is_in_image_branch(layer)]
        if not rest or not _is_wan_22_for_images(self.source.models[component]):
            return fit(layers, names, strength)
        unused = tuple(key for layer, _ in layers if _is_in_image_branch(layer) for key in layer.keys)
        return fit(rest, names, strength)._replace(unused=unused)

    def _eligible_models(self, lora: Lora) -> dict[str, str]:
        """The components that the file may go to: name for people -> name in the source."""
        models = {name: name for name in sorted(self.source.models)}
        if stored := self.source.models.get(ALONE):
            is_text_model = classes.library_of(stored.model_class) == "transformers"
            is_plausible = lora.component and _names_a_denoiser(lora.component) != is_text_model
            usual = "text_encoder" if is_text_model else "unet" if "UNet" in stored.model_class.__name__ else None
            name = self._lone_name() or (lora.component if is_plausible else usual) or "transformer"
            models = {name: ALONE}
        if lora.component and lora.component not in models:
            raise DqcError(
                f"{lora.path.name} is aimed at {lora.component}, which is not among the models being loaded."
                f"{suggest(lora.component, models)} Choose from: {', '.join(models)}."
            )
        return {lora.component: models[lora.component]} if lora.component else models

    def _lone_name(self) -> str | None:
        """What a lone model is in its pipeline, if its folder says."""
        origin = next(iter(self.source.models.values())).origin
        is_telling = origin.name.startswith("text_encoder") or _names_a_denoiser(origin.name)
        return origin.name if is_telling and origin.is_dir() else None

    def _is_home(self, part: Part, component: str, in_source: str, parts: Collection[Part]) -> bool:
        if isinstance(part, str) or component in parts:
            return part == component
        if part is Kind.DENOISER:
            return in_source in self.source.denoisers if in_source else _names_a_denoiser(component)
        class_name = self.source.models[in_source].model_class.__name__
        return component.startswith("text_encoder") and (part is Kind.TEXT_ENCODER or part.name in class_name)

    def _names_of(self, component: str) -> ModelNames:
        stored = self.source.models[component]
        return ModelNames(classes.build_on_meta(stored.model_class, stored.config, stored=stored.tensors))

    def _require_unquantized(self, lora: Lora, component: str) -> None:
        if self.source.models[component].quantization:
            raise DqcError(
                f"{self.source.models[component].origin} is already quantized, so merging {lora.path.name} would round "
                "twice. Merge it into the original model, or keep it as an adapter with load_lora_weights."
            )


def _label(part: Part) -> str:
    return part if isinstance(part, str) else part.value


def _names_a_denoiser(component: str) -> bool:
    return components.kind_by_name(component) is components.Kind.DENOISER


def _is_in_image_branch(layer: Layer) -> bool:
    return bool(_WAN_IMAGE_BRANCH.fullmatch(flattened(layer.name)))


def _is_wan_22_for_images(stored: StoredModel) -> bool:
    """It gets its picture as more channels of input, and in no other way."""
    config = stored.config
    has_picture = config.get("in_channels", 0) > (config.get("out_channels") or math.inf)
    has_branch = config.get("image_dim") or config.get("added_kv_proj_dim")
    return stored.model_class.__name__ == "WanTransformer3DModel" and has_picture and not has_branch


class Fit(NamedTuple):
    changes: ModelChanges
    # Key -> why it cannot be merged.
    problems: dict[str, str]
    # The keys that are left out under a rule.
    unused: tuple[str, ...] = ()


def fit(layers: Layers, names: ModelNames, strength: float) -> Fit:
    changes: ModelChanges = []
    problems: dict[str, str] = {}
    for layer, updates in layers:
        try:
            changes += [Change(layer, *names.place(layer, update), strength) for update in updates]
        except MisfitError as misfit:
            problems |= dict.fromkeys(layer.keys, str(misfit))
    return Fit(changes, problems) if problems else _without_repeats(changes)


class _Band(NamedTuple):
    """The rows of one tensor that a change covers."""

    rows: Rows
    values: Matrix
    change: Change

    def overlap(self, other: _Band) -> Matrix:
        start, stop = max(self.rows.start, other.rows.start), min(self.rows.stop, other.rows.stop)
        return self.values.between(start - self.rows.start, stop - self.rows.start)


def _without_repeats(changes: ModelChanges) -> Fit:
    """Some files hold a layer twice, fused and apart, to suit two loaders. Adding both would double its strength."""
    seen: defaultdict[str, list[_Band]] = defaultdict(list)
    kept: ModelChanges = []
    problems: dict[str, str] = {}
    for change in sorted(changes, key=lambda change: -len(change.targets)):
        bands = [_Band(rows, values, change) for rows, values in change.split(change.update.values)]
        clashes = [
            (band, earlier)
            for band in bands
            for earlier in seen[band.rows.name]
            if earlier.change.layer is not change.layer and band.overlap(earlier).height > 0
        ]
        if not clashes:
            kept.append(change)
            for band in bands:
                seen[band.rows.name].append(band)
        elif sum(_repeated_rows(*clash) for clash in clashes) != change.update.values.height:
            reason = f"{clashes[0][1].change.layer.keys[0]} makes another change to the same layer"
            problems |= dict.fromkeys(change.layer.keys, reason)
    return Fit(kept, problems)


def _repeated_rows(one: _Band, other: _Band) -> int:
    """How many rows the two share, if both are plain sums that agree on them."""
    if any(band.change.update.magnitudes or band.change.update.replaces for band in (one, other)):
        return 0
    pairs = zip(one.overlap(other).bands(), other.overlap(one).bands(), strict=True)
    agree = all((ours - theirs).norm() <= _SAME_CHANGE * theirs.norm() for ours, theirs in pairs)
    return one.overlap(other).height * agree
