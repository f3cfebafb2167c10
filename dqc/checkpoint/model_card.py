"""A checkpoint's README.md, as the hub shows it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, metadata_load

from dqc import __version__
from dqc.checkpoint.assembly import Assembly
from dqc.checkpoint.location import MODULAR_INDEX, PIPELINE_INDEX
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.source import Source
from dqc.errors import first_line
from dqc.io.documents import yaml_text
from dqc.io.markdown import fenced, plain, table
from dqc.io.public import public_value
from dqc.io.sizes import format_bytes
from dqc.models.components import main_component

logger = logging.getLogger(__name__)
MODEL_CARD = "README.md"
PICTURES = "card-pictures/"
MAX_CARD_BYTES = 1 << 20
# Of the base model's card: what stays true of a quantized copy, besides its tags.
INHERITED = ("license", "license_name", "license_link", "pipeline_tag")
# `--format` -> how its own reader opens it.
_OTHER_READERS = {
    "vllm-omni": "vLLM-Omni serves it without dqc: `vllm serve PATH --omni`.",
    "modelopt": "It has NVIDIA ModelOpt's layout, which vLLM-Omni serves without dqc: `vllm serve PATH --omni`.",
    "compressed-tensors": "It has the compressed-tensors layout, so that package's readers open it without dqc.",
    "comfyui": "ComfyUI loads each file without dqc, from `models/diffusion_models` or `models/text_encoders`.",
}
# The tasks that need only a prompt, and what they make.
_SUFFIXES = {"text-to-image": ".png", "text-to-video": ".mp4"}
# Takes the finished folder, adds pictures to it, and returns the card's section on quality. It may refuse the weights.
Proof = Callable[[Path], str]


@dataclass(frozen=True)
class CardFacts:
    """What a card says that neither the provenance nor the folder can."""

    # From the base model's card.
    inherited: Mapping[str, Any] = field(default_factory=dict)
    # Component -> the size of its files in the source.
    source_bytes: Mapping[str, int] = field(default_factory=dict)
    proof: Proof | None = None

    @classmethod
    def of(cls, source: Source, proof: Proof | None = None) -> CardFacts:
        """A bundle's parts have no size of their own."""
        files = [path for stored in source.models.values() for path in stored.files]
        sizes = {
            name: sum(path.stat().st_size for path in stored.files) if stored.is_here else stored.nbytes
            for name, stored in source.models.items()
            if all(files.count(path) == 1 for path in stored.files)
        }
        return cls(_inherited(source), sizes, proof)


def _inherited(source: Source) -> dict[str, Any]:
    """A denoiser from another file only borrows the pipeline's configs, and may have another licence."""
    main, location = main_component(source.kinds), source.location
    if source.models[main].origin.is_file() or (isinstance(source, Assembly) and main in source.replaced):
        return {}
    folders = [location.folder, location.root]
    if not location.is_hub and (location.root.absolute().parent / PIPELINE_INDEX).is_file():
        folders.append(location.root.absolute().parent)
    try:
        path = next((folder / MODEL_CARD for folder in folders if location.obtain(folder / MODEL_CARD)), None)
        if path and path.stat().st_size > MAX_CARD_BYTES:
            raise ValueError(f"it has more than {MAX_CARD_BYTES:,} bytes")
        stated = (metadata_load(path) if path else None) or {}
    except Exception as error:  # YAML's, the codec's or the hub's. The weights do not depend on it.
        logger.warning("The base model's card cannot be read (%s). Add its licence to the new one.", first_line(error))
        return {}
    kept: dict[str, Any] = {key: stated[key] for key in INHERITED if isinstance(stated.get(key), str)}
    if isinstance(tags := stated.get("tags"), list):
        kept["tags"] = [tag for tag in tags if isinstance(tag, str)]
    return public_value(kept)


def model_card(
    provenance: Provenance, layout: str = "dqc", folder: Path | None = None, facts: CardFacts | None = None
) -> str:
    """`folder` holds the finished weights."""
    return "\n\n".join(filter(None, _blocks(provenance, layout, folder, facts or CardFacts()))) + "\n"


def _blocks(provenance: Provenance, layout: str, folder: Path | None, facts: CardFacts) -> Iterator[str]:
    base, inherited = provenance.base_model, dict(facts.inherited)
    tags = list(dict.fromkeys([*inherited.pop("tags", ()), "dqc", "quantized"]))
    relation = "quantized" if base else None
    metadata = ModelCardData(
        base_model=base, base_model_relation=relation, library_name="diffusers", tags=tags, **inherited
    )
    yield f"---\n{metadata.to_yaml()}\n---"
    yield f"# {plain(base.rpartition('/')[2])}, quantized" if base else "# A quantized diffusion model"
    licence = inherited.get("license_name") or inherited.get("license")
    named = f" ({plain(licence)})" if licence else ""
    yield f"Written by dqc {__version__}. The licence of the base model{named} applies."
    if not base or "/" not in base:
        yield "Before you upload it, set `base_model` above to the base model's hub id."
    if folder:
        yield from ("## Size", _sizes(folder, facts.source_bytes))
        if facts.proof:
            yield from ("## Quality", facts.proof(folder))
    is_pipeline = folder is not None and any((folder / index).is_file() for index in (PIPELINE_INDEX, MODULAR_INDEX))
    yield from (
        "## Loading",
        _OTHER_READERS.get(layout, ""),
        *_usage(layout, is_pipeline, inherited.get("pipeline_tag")),
    )
    if recipe := provenance.model_dump()["recipe"]:
        yield from ("## Recipe", fenced(yaml_text(recipe), "yaml"))
        if "calibration" in recipe:
            yield "Any prompts and pictures that it was calibrated on are left out."
    if provenance.components:
        yield from ("## Components from other files", fenced(yaml_text(provenance.components), "yaml"))
    if provenance.loras:
        yield from ("## Merged LoRAs", fenced(yaml_text(provenance.loras), "yaml"))


def _sizes(folder: Path, source_bytes: Mapping[str, int]) -> str:
    """A row for each model's folder, or for each of ComfyUI's files."""
    sizes: dict[str, int] = {}
    for path in sorted(folder.rglob("*.safetensors")):
        is_in_a_folder = (path.parent / "config.json").is_file()
        name = "/".join(path.parent.relative_to(folder).parts) if is_in_a_folder else path.name
        sizes[name] = sizes.get(name, 0) + path.stat().st_size
    pairs = [(name or "model", size, source_bytes.get(name)) for name, size in sizes.items()]
    is_known = all(before for _, _, before in pairs)
    if len(pairs) > 1:
        pairs.append(("total", sum(sizes.values()), sum(before or 0 for _, _, before in pairs)))
    if not is_known:
        return table(["Weights", "On disk"], [[name, format_bytes(size)] for name, size, _ in pairs])
    rows = [
        [name, format_bytes(size), format_bytes(before), f"{size / before:.0%}"]
        for name, size, before in pairs
        if before
    ]
    return table(["Weights", "On disk", "Base model", "Share"], rows)


def _usage(layout: str, is_pipeline: bool, task: str | None) -> Iterator[str]:
    if layout == "comfyui":
        call = 'model = dqc.load("FILE.safetensors", config="BASE_MODEL", device="cuda")'
    else:
        call = f'{"pipe" if is_pipeline else "model"} = dqc.load("PATH", device="cuda")  # This folder, or its hub id.'
    yield fenced(f"import dqc\n\n{call}\n", "python")
    if is_pipeline and task in _SUFFIXES:
        yield "Or, with no Python:"
        yield fenced(f'dqc generate PATH --prompt "a fox in snow" -o fox{_SUFFIXES[task]}\n', "sh")
