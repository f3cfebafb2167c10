"""Hub ids and single files."""

import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

import dqc
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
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
