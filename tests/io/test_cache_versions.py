"""Each kind of cache entry against a stored result. A failure means that users' entries would now be wrong.

Then raise that kind's number in `dqc.io.keys.VERSIONS`, and store the new result under the new number.
"""

import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image

import dqc
from dqc.checkpoint import journal
from dqc.checkpoint.foreign.layouts import LAYOUTS
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.manifest import checksum
from dqc.io.cache import Cache
from dqc.io.keys import VERSIONS
from dqc.loading.file_to_file import quantize_files
from dqc.quant_methods import METHODS
from dqc.serving import replicas, wire
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS
from tests.support.loras import save
from tests.support.models import RECIPES, paint, relative_error, toy

pytestmark = pytest.mark.oldest
LAYER = "transformer_blocks.0.attn.to_q"
CALIBRATED = {
    "method": "nvfp4",
    "include": [LAYER, "transformer_blocks.0.ff.net.2"],
    "smoothing": True,
    "low_rank": 8,
    "gptq": True,
    "static_activations": True,
    "calibration": {"prompts": list(TOY_PROMPTS[:2]), "steps": 2, "arguments": TOY_ARGUMENTS},
}
# Kind -> version -> result.
STORED = {
    "weights": {1: "0e0df09e7d7c2a3a", 2: "0e0df09e7d7c2a3a"},
    "journal": {1: "229c1b08432d48d0", 2: "c0730d1758f0636e"},
    "calibration": {
        1: {
            "attn.to_q error": 0.08967,
            "attn.to_q mul_scale": 11.54,
            "attn.to_q input_scale": 0.002529,
            "attn.to_q low_rank_down": 7.324,
            "ff.net.2 error": 0.09831,
            "ff.net.2 mul_scale": 24.3,
            "ff.net.2 input_scale": 0.002033,
            "ff.net.2 low_rank_down": 11.09,
        }
    },
    "references": {
        3: [
            [188.1, 183.3, 205.8, 203.6],
            [177.7, 164.4, 186.8, 190.5],
            [194.4, 203.9, 207.9, 205.7],
            [205.4, 197.2, 190.5, 193.0],
        ]
    },
    "checksums": {1: "f1f8a93f50849ac39408a4433b952d71"},
}


def stored(kind):
    return STORED[kind][VERSIONS[kind]]


def digest(tensors):
    content = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        content.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return content.hexdigest()[:16]


def test_every_kind_has_a_result():
    assert STORED.keys() == VERSIONS.keys()


def test_weights(tmp_path):
    """A layer for each format. The LoRA's products are exact, so no machine's order of summing matters."""
    source = dqc.load(TOY_FLUX / "transformer")
    layers = [name for name, _ in source.named_modules() if name.endswith(("to_q", "to_k", "to_v"))]
    settings = [*RECIPES.values(), *sorted(METHODS.keys() - RECIPES.keys())]
    overrides = dict(zip(layers[: len(settings)], settings, strict=True))
    rows, columns = source.get_submodule(LAYER).weight.shape
    factors = {"lora_B": torch.arange(rows)[:, None] % 5 / 64, "lora_A": torch.arange(columns)[None] % 3 / 8}
    lora = save(tmp_path / "a.safetensors", {f"transformer.{LAYER}.{key}.weight": t for key, t in factors.items()})
    model = dqc.load(TOY_FLUX / "transformer", {"method": "int8", "overrides": overrides}, lora=lora)
    result = digest(disk_tensors(model))
    assert result == stored("weights")


def test_journal(tmp_path, monkeypatch):
    """A resumed run skips a number of tensors, and trusts the bytes at their places."""
    note, places = journal.Journal.note, {}

    def noting(self, place):
        places[place.path.name, place.offset, place.nbytes] = checksum(place.path, place.offset, place.nbytes)
        note(self, place)

    monkeypatch.setattr(journal.Journal, "note", noting)
    recipe, content = dqc.Recipe(method="fp8", include=["single_transformer_blocks.0.*"]), hashlib.sha256()
    for layout in ("dqc", *sorted(LAYOUTS.keys() - {"comfyui"})):
        quantize_files(TOY_FLUX / "transformer", recipe, tmp_path / layout, layout=layout)
        content.update(json.dumps(list(places.items())).encode())
        places.clear()
    result = content.hexdigest()[:16]
    assert result == stored("journal")


def test_calibration(tmp_path, monkeypatch):
    """Sums differ between machines and flip a few codes, so sizes are compared. An upgrade then finds the entries."""
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    original = dqc.load(TOY_FLUX / "transformer", dtype="float32")
    model, result = toy(CALIBRATED, dtype="float32").transformer, {}
    for name in CALIBRATED["include"]:
        layer, label = model.get_submodule(name), name.removeprefix("transformer_blocks.0.")
        result[f"{label} error"] = relative_error(layer.dequantize(), original.get_submodule(name).weight)
        for field in ("mul_scale", "input_scale", "low_rank_down"):
            if field in layer.fields:
                result[f"{label} {field}"] = float(layer.fields[field].float().norm())
    assert result == pytest.approx(stored("calibration"), rel=0.02)
    upgrade(monkeypatch)
    monkeypatch.delattr("dqc.calibration.run.fit_model")
    toy(CALIBRATED, dtype="float32")


@pytest.mark.usefixtures("without_lpips")
def test_references(tmp_path):
    """The mean of each tile, in levels of 255. Machines differ in the rounding of a few pixels."""
    settings = {"steps": 2, "arguments": TOY_ARGUMENTS, "dtype": "float32", "probes": 0, "cache": False}
    dqc.compare(TOY_FLUX, "none", TOY_PROMPTS[:1], out=tmp_path, **settings)
    (file,) = (tmp_path / "images" / "0-reference").iterdir()
    result = np.asarray(Image.open(file))[..., 0].reshape(4, 16, 4, 16).mean((1, 3))
    assert result == pytest.approx(np.array(stored("references")), abs=0.25)


def test_checksums(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(256)))
    result = checksum(tmp_path / "file")
    assert result == stored("checksums")


def upgrade(monkeypatch):
    monkeypatch.setattr("dqc.io.keys.source_digest", lambda: "another commit")
    monkeypatch.setattr(dqc, "__version__", "99.0")


@pytest.mark.parametrize("kind", [*VERSIONS, "kernels", "tunings", "backends", "probation"])
def test_an_upgrade_drops_only_what_has_no_version_or_a_new_one(kind, monkeypatch):
    before = Cache.named(kind).entry("key")
    upgrade(monkeypatch)
    assert (Cache.named(kind).entry("key") == before) == (kind in VERSIONS)
    monkeypatch.setitem(VERSIONS, kind, 99)
    assert Cache.named(kind).entry("key") != before


def test_a_fleets_weights_outlast_an_upgrade_but_not_a_new_version(flux_folder, tmp_path, monkeypatch):
    def entries():
        dqc.load(flux_folder, "int8", cache=tmp_path)
        return len(list(tmp_path.iterdir()))

    assert entries() == 1
    upgrade(monkeypatch)
    assert entries() == 1
    monkeypatch.setitem(VERSIONS, "weights", 99)
    assert entries() == 2


def test_a_pipeline_starts_from_a_peer_of_another_release_but_not_of_another_version(monkeypatch, caplog):
    """Both ends run here: the sender's keys are taken before the upgrade."""
    running = toy("int8")
    key, tensors = replicas._plan_key(running.transformer), sorted(disk_tensors(running.transformer).items())
    offers, arriving = [], iter(tensors)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr(wire, "send_json", lambda peer, offer: offers.append(offer["transformer"][0]))
    replies = (reply for offer in offers for reply in (None if offer == key else "another plan", {}))
    monkeypatch.setattr(wire, "receive_json", lambda peer: next(replies))
    monkeypatch.setattr(wire, "receive_into", lambda peer, tensor: tensor.copy_(next(arriving)[1]))
    upgrade(monkeypatch)
    assert torch.equal(paint(toy("int8", peer=dqc.Peer(0))), paint(running))
    assert next(arriving, None) is None
    monkeypatch.setitem(VERSIONS, "weights", 99)
    toy("int8", peer=dqc.Peer(0))
    assert "another plan" in caplog.text
