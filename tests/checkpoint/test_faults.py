import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint import manifest
from dqc.checkpoint.tensor_files import StoredTensor
from dqc.errors import RunError
from dqc.io.publish import only_writer
from dqc.loading.file_to_file import quantize_files
from tests.support.models import flux

WEIGHTS = "diffusion_pytorch_model.safetensors"
LAYER = "transformer_blocks.0.attn.to_q"
INT8 = dqc.Recipe.of("int8")


@pytest.fixture
def checkpoint(flux_folder, tmp_path):
    quantize_files(flux_folder, INT8, tmp_path / "out")
    return tmp_path / "out"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors(change):
    def damage(folder):
        stored = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        change(stored)
        save_file(stored, folder / WEIGHTS)

    return damage


def config(change):
    def damage(folder):
        stored = json.loads((folder / "config.json").read_text())
        change(stored)
        (folder / "config.json").write_text(json.dumps(stored))

    return damage


def index(shard):
    return lambda folder: (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / WEIGHTS, 100_000),
    "LFS pointer": lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "safetensors only": lambda folder: (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.bin"),
    "not a shard beside it": index("../other.safetensors"),
    "gone.safetensors is missing": index("gone.safetensors"),
    f"lacks {LAYER}.weight_scale": tensors(lambda t: t.pop(f"{LAYER}.weight_scale")),
    "does not explain": tensors(lambda t: t.update({f"{LAYER}.input_scale": torch.ones(1)})),
    "should be torch.float32": tensors(lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(48, 1).half()})),
    r"\[1, 48\], but": tensors(lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(1, 48)})),
    "weight_scale holds NaN": tensors(lambda t: t[f"{LAYER}.weight_scale"].fill_(torch.nan)),
    "Upgrade dqc": config(lambda c: c["quantization_config"].update(format_version=99)),
    "has the key": config(lambda c: c["quantization_config"].update(clip=448)),
    "newer dqc": config(lambda c: c["quantization_config"]["layers"][LAYER].update(twist=1)),
    "is damaged": config(lambda c: c["quantization_config"]["layers"][LAYER]["weights"].update(element="e9m9")),
    "another tool": config(lambda c: c["quantization_config"].update(quant_method="other")),
    "does not say how": config(lambda c: c.pop("quantization_config")),
    "runs no code": config(lambda c: c.update(_class_name="MyOwnModel")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_an_error_that_names_the_cause(checkpoint, message):
    DAMAGE[message](checkpoint)
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(checkpoint)


def test_a_config_with_endless_layers_is_refused(checkpoint, monkeypatch):
    monkeypatch.setattr("dqc.models.classes.MAX_MODULES", 1000)
    dqc.load(checkpoint)
    config(lambda c: c.update(num_layers=100))(checkpoint)
    with pytest.raises(dqc.DqcError, match=r"config\.json .*more than 1,000 modules"):
        dqc.load(checkpoint)


def test_checksums_find_one_flipped_bit(checkpoint):
    assert manifest.verify(checkpoint) == 2
    raw = bytearray((checkpoint / WEIGHTS).read_bytes())
    raw[-1] ^= 1
    (checkpoint / WEIGHTS).write_bytes(raw)
    with pytest.raises(dqc.DqcError, match="has changed"):
        manifest.verify(checkpoint)


@pytest.mark.parametrize("layer", [LAYER, "x_embedder"])
def test_inf_in_a_source_is_named_and_nothing_is_written(tmp_path, layer):
    model = flux()
    model.get_submodule(layer).weight[0, 0] = torch.inf
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(dqc.DqcError, match=f"{layer}.weight holds NaN or Inf"):
        quantize_files(tmp_path / "source", INT8, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["source"]


def test_only_force_replaces_a_checkpoint(flux_folder, checkpoint):
    with pytest.raises(dqc.DqcError, match="--force"):
        quantize_files(flux_folder, dqc.Recipe.of("fp8"), checkpoint)
    quantize_files(flux_folder, dqc.Recipe.of("fp8"), checkpoint, force=True)
    assert dqc.load(checkpoint).get_submodule(LAYER).spec.method == "fp8"


def test_even_force_keeps_the_source_and_other_peoples_folders(flux_folder, tmp_path):
    source = shutil.copytree(flux_folder, tmp_path / "source")
    shutil.copytree(flux_folder, tmp_path / "other")
    before = contents(tmp_path)
    for out in (source, source / "inside", tmp_path, tmp_path / "other"):
        with pytest.raises(dqc.DqcError, match=r"overlaps|even --force"):
            quantize_files(source, INT8, out, force=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "No space"), RunError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_earlier_checkpoint_whole(flux_folder, checkpoint, monkeypatch, fault, raised):
    before = contents(checkpoint)

    def fail(*arguments):
        raise fault

    monkeypatch.setattr(StoredTensor, "write", fail)
    with pytest.raises(raised):
        quantize_files(flux_folder, dqc.Recipe.of("fp8"), checkpoint, force=True)
    assert contents(checkpoint) == before
    assert [path for path in checkpoint.parent.iterdir() if path.is_dir()] == [checkpoint]


def test_a_full_disk_or_a_second_writer_is_refused_at_the_start(flux_folder, tmp_path, monkeypatch):
    with only_writer(tmp_path / "out"), pytest.raises(dqc.DqcError, match="Another dqc run"):
        quantize_files(flux_folder, INT8, tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(dqc.DqcError, match="Make room"):
        quantize_files(flux_folder, INT8, tmp_path / "out")


def test_a_model_that_its_config_cannot_rebuild_is_not_saved(tmp_path):
    model = flux()
    model.fuse_qkv_projections()
    dqc.quantize(model, "int8")
    with pytest.raises(dqc.DqcError, match="differs from what its config builds"):
        dqc.save(model, tmp_path / "out")
