"""The hub's real client, against a hub on the loopback interface."""

import diffusers
import huggingface_hub
import pytest
import torch

import dqc
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.source import Source
from tests.support.hub import REPOSITORY, serving
from tests.support.models import paint, toy


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "remote", monkeypatch) as server:
        yield server


def load(tmp_path, **options):
    return dqc.load(REPOSITORY, cache_dir=tmp_path / "cache", **options)


@pytest.mark.parametrize("how", ["local_files_only", "HF_HUB_OFFLINE"])
def test_a_cache_that_diffusers_filled_works_offline(hub, tmp_path, monkeypatch, how):
    snapshot = diffusers.FluxPipeline.download(REPOSITORY, cache_dir=tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    hub.refusals, options = [418], {"local_files_only": how == "local_files_only"}
    assert torch.equal(paint(load(tmp_path, **options)), paint(toy()))
    assert hub.refusals == [418]
    (tmp_path / snapshot / "vae" / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(dqc.DqcError, match=r"vae.* not in the hub's cache"):
        load(tmp_path, **options)


def test_a_busy_hub_is_asked_again(hub, tmp_path):
    hub.refusals = [429, 503, 429]
    (file,) = (hub.folder / "transformer").glob("*.safetensors")
    file.rename(file.with_suffix(".fp16.safetensors"))
    assert torch.equal(paint(load(tmp_path, variant="fp16")), paint(toy()))
    assert not hub.refusals


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_stays_busy_is_not_blamed_on_spelling(hub, tmp_path, monkeypatch, status):
    monkeypatch.setattr("dqc.checkpoint.location.PATIENCE_SECONDS", 0.2)
    hub.refusals = [status] * 100
    with pytest.raises(dqc.DqcError, match=rf"HTTP {status}.*Try again later") as caught:
        load(tmp_path)
    assert "spelling" not in str(caught.value)


def test_the_cache_stands_in_for_a_busy_hub_as_far_as_it_goes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.location.PATIENCE_SECONDS", 0.05)
    snapshot = tmp_path / diffusers.FluxPipeline.download(REPOSITORY, cache_dir=tmp_path / "cache")
    hub.refusals = [429] * 100
    source = Source.open(REPOSITORY, HubOptions(cache_dir=tmp_path / "cache"))
    assert all(stored.is_here for stored in source.models.values())
    (snapshot / "model_index.json").unlink()
    with pytest.raises(dqc.DqcError, match="HTTP 429"):
        load(tmp_path)


def test_a_cache_hit_downloads_no_denoiser(hub, tmp_path):
    options = {"cache": tmp_path / "weights"}
    miss = dqc.load(REPOSITORY, "int8", cache_dir=tmp_path / "first", **options)
    hit = dqc.load(REPOSITORY, "int8", cache_dir=tmp_path / "second", **options)
    assert torch.equal(paint(hit), paint(miss))
    downloaded = {path.parent.name for path in (tmp_path / "second").rglob("*.safetensors")}
    assert downloaded == {"vae", "text_encoder", "text_encoder_2"}
