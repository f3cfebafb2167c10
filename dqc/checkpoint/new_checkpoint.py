"""The folder of a checkpoint that is being written: what it may replace, its model card and its manifest."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import ModelCardData

from dqc import __version__
from dqc.checkpoint.layout import FORMAT_VERSION
from dqc.checkpoint.location import MODULAR_INDEX, PIPELINE_INDEX, WEIGHT_SUFFIXES
from dqc.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    Provenance,
    checksums,
    header_checksum,
    refuse_changed,
    written_by_dqc,
)
from dqc.errors import DqcError
from dqc.io.disk import require_room, sync_all
from dqc.io.documents import yaml_text
from dqc.io.public import public_config
from dqc.io.publish import Staging, publish_folder, refuse_file_name
from dqc.io.text import json_text

MODEL_CARD = "README.md"
# Beside the weights, and for people. The user's own version of one takes precedence over dqc's.
DOCUMENTS = (MODEL_CARD, "LICENSE", "NOTICE")
SYNC_SECONDS = 0.2
# `--format` -> how its own reader opens it.
_OTHER_READERS = {
    "vllm-omni": "vLLM-Omni serves it without dqc: `vllm serve PATH --omni`.",
    "modelopt": "It has NVIDIA ModelOpt's layout, which vLLM-Omni serves without dqc: `vllm serve PATH --omni`.",
    "compressed-tensors": "It has the compressed-tensors layout, so that package's readers open it without dqc.",
    "comfyui": "ComfyUI loads each file without dqc, from `models/diffusion_models` or `models/text_encoders`.",
}


@contextmanager
def new_checkpoint(
    out: Path, size: int, provenance: Provenance, force: bool, inputs: Collection[Path] = (), layout: str = "dqc"
) -> Iterator[Staging]:
    cure = "Name a folder. For one .safetensors file, pass --format comfyui."
    refuse_file_name(out, (*WEIGHT_SUFFIXES, ".sft", ".gguf"), cure)
    earlier = partial(_earlier_checkpoint, out, force)
    with publish_folder(out, earlier, inputs) as staging:
        require_room(staging.folder, size - sum((staging.folder / name).stat().st_size for name in staging.files), out)
        with _syncing(staging.folder):
            yield staging
        (staging.folder / MODEL_CARD).write_text(model_card(provenance, layout), encoding="utf-8")
        for name in staging.files:
            if name.startswith(DOCUMENTS) and (out / name).exists() and name not in earlier():
                (staging.folder / name).unlink()
        seal(staging, provenance)


def seal(staging: Staging, provenance: Provenance) -> None:
    """Take local paths out of the staged configs, and list all the files in a manifest."""
    folder, names = staging.folder, [name for name in staging.files if name != MANIFEST]
    for name in names:
        if name.endswith(("config.json", PIPELINE_INDEX, MODULAR_INDEX)):
            _drop_local_paths(folder / name)
    documents = [name for name in names if name.startswith(DOCUMENTS)]
    Manifest(
        format_version=FORMAT_VERSION,
        xxh3_128=checksums(folder, [name for name in names if name not in documents]),
        documents=checksums(folder, documents),
        headers={name: header_checksum(folder / name) for name in names if name.endswith(".safetensors")},
        provenance=provenance,
    ).write(folder)


def _drop_local_paths(path: Path) -> None:
    with suppress(ValueError, RecursionError):  # No library reads such a file either.
        config = json.loads(path.read_bytes())
        if (cleaned := public_config(config)) != config:
            path.write_text(json_text(cleaned, allow_nan=True))


def _earlier_checkpoint(out: Path, force: bool) -> set[str]:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return set()
    if not (out / MANIFEST).is_file():
        raise DqcError(f"{out} exists, and is not a checkpoint of dqc, so even --force keeps it. Choose another.")
    if not force:
        raise DqcError(f"{out} exists. Pass --force (force=True) to replace it, or choose another folder.")
    names = written_by_dqc(out)
    refuse_changed(out, Manifest.read(out).xxh3_128, names)
    return names


@contextmanager
def _syncing(folder: Path) -> Iterator[None]:
    """Keep the disk busy while the folder is written, so that little is left to wait for at the end."""
    done = threading.Event()

    def keep_syncing() -> None:
        while not done.wait(SYNC_SECONDS):
            with suppress(FileNotFoundError):  # An earlier run's work may be being discarded.
                sync_all(folder.rglob("*.safetensors"))

    with ThreadPoolExecutor(1) as pool:
        syncer = pool.submit(keep_syncing)
        try:
            yield
        finally:
            done.set()
        syncer.result()  # The system reports a failed write only once.


def model_card(provenance: Provenance, layout: str = "dqc") -> str:
    base = provenance.base_model
    relation = "quantized" if base else None
    metadata = ModelCardData(
        base_model=base, base_model_relation=relation, library_name="diffusers", tags=["dqc", "quantized"]
    )
    blocks = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# A quantized diffusion model\n\nWritten by dqc {__version__}. The licence of the base model applies.",
    ]
    if not base or "/" not in base:
        blocks.append("Before you upload it, set `base_model` above to the base model's hub id.")
    if recipe := provenance.model_dump()["recipe"]:
        blocks += ["## Recipe", _fenced(yaml_text(recipe), "yaml")]
        if "calibration" in recipe:
            blocks.append("Any prompts and pictures that it was calibrated on are left out.")
    if provenance.components:
        blocks += ["## Components from other files", _fenced(yaml_text(provenance.components), "yaml")]
    if provenance.loras:
        blocks += ["## Merged LoRAs", _fenced(yaml_text(provenance.loras), "yaml")]
    usage = 'import dqc\n\nmodel = dqc.load("PATH", device="cuda")  # This folder, or its hub id.\n'
    if layout == "comfyui":
        usage = 'import dqc\n\nmodel = dqc.load("FILE.safetensors", config="BASE_MODEL", device="cuda")\n'
    blocks += ["## Loading", _OTHER_READERS.get(layout, ""), _fenced(usage, "python")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in the user's names and patterns."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
