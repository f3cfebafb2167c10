"""Hub ids and single files."""

import json
import os
import shutil
import socket

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command, python
from tests.support.families import FAMILIES, wan_as_its_maker_names_it
from tests.support.models import paint, toy


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository with more in it than anyone needs. Returns the snapshot, and the calls that filled it."""
    remote, snapshot, calls = shutil.copytree(TOY_FLUX, tmp_path / "remote"), tmp_path / "c0ffee", []
    toy(dtype="float16").save_pretrained(remote, variant="fp16")
    for extra in ("flux1.safetensors", "vae/diffusion_pytorch_model.bin", "transformer/code.py", "sample.png"):
        (remote / extra).write_text("unused")

    def download(repository, allow_patterns, ignore_patterns, **options):
        calls.append(options)
        files = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).unlink(missing_ok=True)
            (snapshot / name).symlink_to(remote / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return snapshot, calls


def test_only_the_variants_files_are_fetched_all_from_one_commit(hub):
    snapshot, calls = hub
    pipe = dqc.load("owner/model", "int8", variant="fp16", revision="v2", token="secret")
    assert pipe.transformer.dtype == torch.float16
    assert paint(pipe).isfinite().all()
    others = [path.name for path in snapshot.rglob("*.*") if path.suffix != ".json"]
    assert len(others) == 4
    assert all(name.endswith(".fp16.safetensors") for name in others)
    assert [call["revision"] for call in calls] == ["v2", "c0ffee", "c0ffee"]
    assert {call["token"] for call in calls} == {"secret"}


def test_a_subfolder_fetches_one_model(hub):
    assert type(dqc.load("owner/model", "fp8", subfolder="transformer")).__name__ == "FluxTransformer2DModel"
    assert sorted(path.name for path in hub[0].rglob("*.*")) == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(dqc.DqcError, match="hf auth login"):
        dqc.load("owner/model")


@pytest.mark.slow
def test_a_real_model_loads_offline_once_it_is_cached():
    online = dqc.load("google/ddpm-cifar10-32", "int8", revision="main")
    offline = dqc.load("google/ddpm-cifar10-32", "int8", local_files_only=True)
    torch.testing.assert_close(offline.unet.state_dict(), online.unet.state_dict(), rtol=0, atol=0)


def test_a_single_file_in_its_makers_layout(tmp_path):
    family = FAMILIES["Wan 2.1"]
    model = family.build()
    model.save_config(tmp_path / "config")
    save_file(wan_as_its_maker_names_it(model), file := tmp_path / "wan.safetensors")
    dqc.quantize(model, "int8")
    flags = "--config", tmp_path / "config", "-m", "int8", "-o", tmp_path / "out"
    assert dqc_command("quantize", file, *flags).exit_code == 0
    for loaded in (dqc.load(file, "int8", config=tmp_path / "config"), dqc.load(tmp_path / "out")):
        assert torch.equal(family.run(loaded), family.run(model))
    with pytest.raises(dqc.DqcError, match=r"cannot read|lacks"):
        dqc.load(file, "int8", config=TOY_FLUX)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({}, tmp_path / "model.ckpt")
    with pytest.raises(dqc.DqcError, match="can run code"):
        dqc.load(tmp_path / "model.ckpt", "int8")


@pytest.mark.slow
def test_a_misspelt_model_or_no_network_says_what_to_check(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = python("-m", "dqc", "inspect", "owner/modle", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path))
    assert result.returncode == 2
    assert "Check the spelling, your login and the network" in result.stderr


def test_a_folder_of_symlinks_as_in_the_hubs_cache_gives_a_checkpoint_of_real_files(tmp_path):
    shutil.copytree(TOY_FLUX, tmp_path / "snapshot", copy_function=os.symlink)
    assert dqc_command("quantize", tmp_path / "snapshot", "-m", "fp8", "-o", tmp_path / "out").exit_code == 0
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    assert torch.equal(paint(dqc.load(tmp_path / "out")), paint(toy("fp8")))


def test_a_pipelines_own_code_is_not_run(tmp_path):
    folder = shutil.copytree(TOY_FLUX, tmp_path / "model")
    (folder / "vae" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["own", "OwnVae"]}))
    with pytest.raises(dqc.DqcError, match="runs no code"):
        dqc.load(folder)
    assert not (tmp_path / "ran").exists()
