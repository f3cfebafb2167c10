"""The hub's real client, against a hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import diffusers
import huggingface_hub
import pytest
import torch

import dqc
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.source import Source
from dqc.tools.demo import TOY_FLUX
from tests.support.models import paint, toy

REPOSITORY, COMMIT = "owner/model", "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(urlparse(self.path).path), self.server
        files = {
            p.relative_to(server.folder).as_posix(): p.read_bytes() for p in server.folder.rglob("*") if p.is_file()
        }
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if path.startswith("/api/models/") and server.refusals:
            self.answer(server.refusals.pop(), b"busy")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/"):
            info = {"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif (name := path.split("/", 5)[-1]) in files:
            self.answer(200, files[name], ETag=f'"{tags[name]}"')
        else:
            self.answer(404, b"", **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.refusals = shutil.copytree(TOY_FLUX, tmp_path / "remote"), []
        (server.folder / "LICENSE.md").write_text("Terms")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("dqc.checkpoint.location.FIRST_WAIT_SECONDS", 0.01)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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
