import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dqc
from dqc.serving import weight_cache as cache_module
from dqc.tools.demo import TOY_FLUX
from tests.support.forks import forked_python
from tests.support.loras import write_lora
from tests.support.models import paint, run_flux, toy


def forbid_quantizing(monkeypatch):
    monkeypatch.delattr("dqc.loading.stream.quantize_pieces")


@pytest.fixture
def ftp(tmp_path):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, servers

    (tmp_path / "served").mkdir()
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": authorizers.DummyAuthorizer()})
    handler.authorizer.add_user("fleet", "secret", str(tmp_path / "served"), perm="elradfmw")
    server = servers.FTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, kwargs={"timeout": 0.05}, daemon=True).start()
    yield f"ftp://fleet:secret@127.0.0.1:{server.address[1]}/cache"
    server.close_all()


@pytest.mark.parametrize("is_remote", [False, True])
def test_another_machine_with_its_own_copy_quantizes_nothing(tmp_path, request, monkeypatch, caplog, is_remote):
    cache, lora = request.getfixturevalue("ftp") if is_remote else tmp_path / "cache", write_lora(tmp_path, 1)
    recipe = {"method": "mxfp4", "components": {"text_encoder_2": "int8"}}
    expected = paint(toy(recipe, cache=cache, lora=lora))
    forbid_quantizing(monkeypatch)
    copy = shutil.copytree(TOY_FLUX, tmp_path / "copy")
    assert torch.equal(paint(dqc.load(copy, recipe, cache=cache, lora=lora)), expected)
    assert "cache" not in caplog.text


def test_whatever_changes_the_weights_changes_the_key(flux_folder, tmp_path):
    source, cache = shutil.copytree(flux_folder, tmp_path / "source"), tmp_path / "cache"
    for recipe, dtype in (("int8", None), ({"method": "INT8"}, None), ("fp8", None), ("int8", "float32")):
        dqc.load(source, recipe, dtype=dtype, cache=cache)
    shard = min(source.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\0\0")
    dqc.load(source, "int8", cache=cache)
    assert len(list(cache.glob("*/*.done"))) == 4


def test_a_damaged_entry_is_replaced(flux_folder, tmp_path, monkeypatch, caplog):
    expected = run_flux(dqc.load(flux_folder, "int8", cache=tmp_path))
    (weights,) = tmp_path.rglob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-500] + bytes(500))
    assert torch.equal(run_flux(dqc.load(flux_folder, "int8", cache=tmp_path)), expected)
    assert "damaged entry" in caplog.text
    forbid_quantizing(monkeypatch)
    assert torch.equal(run_flux(dqc.load(flux_folder, "int8", cache=tmp_path)), expected)


WRITER = """
import os, pathlib, sys, time, dqc
from dqc.serving import weight_cache

source, cache, role = sys.argv[1:]
seal = weight_cache.seal

def meet_and_seal(*arguments):
    pathlib.Path(cache, role).touch()
    deadline = time.time() + 120
    while len(list(pathlib.Path(cache).glob("writer*"))) < 3 and time.time() < deadline:
        time.sleep(0.01)
    if role == "writer-killed":
        os.kill(os.getpid(), 9)
    seal(*arguments)

weight_cache.seal = meet_and_seal
dqc.load(source, "int8", cache=cache)
"""


@pytest.mark.slow
def test_racing_writers_and_a_killed_one_leave_it_sound(flux_folder, tmp_path, monkeypatch):
    with ThreadPoolExecutor() as pool:
        runs = pool.map(
            lambda role: forked_python("-c", WRITER, flux_folder, tmp_path, f"writer-{role}"), ("a", "b", "killed")
        )
        assert [run.returncode for run in runs] == [0, 0, -9]
    expected = run_flux(dqc.load(flux_folder, "int8"))
    with monkeypatch.context() as patch:
        forbid_quantizing(patch)
        assert torch.equal(run_flux(dqc.load(flux_folder, "int8", cache=tmp_path)), expected)
    for mark in tmp_path.glob("*/*.done"):
        mark.unlink()
    monkeypatch.setattr(cache_module, "ABANDONED_SECONDS", -60)
    dqc.load(flux_folder, "int8", cache=tmp_path)
    assert len(list(tmp_path.glob("*/*"))) == 2


def test_an_unreachable_cache_costs_a_warning_that_hides_the_password(flux_folder, tmp_path, caplog):
    (tmp_path / "file").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for cache in (
            f"ftp://fleet:secret@127.0.0.1:{closed.getsockname()[1]}/cache",
            "nothing://fleet:secret/x@here/cache?signature=secret",
            tmp_path / "file",
        ):
            caplog.clear()
            assert torch.equal(
                run_flux(dqc.load(flux_folder, "int8", cache=cache)), run_flux(dqc.load(flux_folder, "int8"))
            )
            assert "could not be written" in caplog.text
            assert "secret" not in caplog.text


def test_a_hit_removes_what_a_killed_writer_left_long_ago_and_nothing_else(flux_folder, tmp_path):
    dqc.load(flux_folder, "int8", cache=tmp_path)
    (folder,) = tmp_path.iterdir()
    for name in (f"{int(time.time())}-{'a' * 32}", "2024-notes"):
        (folder / name).mkdir()
    kept = set(folder.iterdir())
    (folder / f"{int(time.time()) - 2 * 86400}-{'b' * 32}").mkdir()
    dqc.load(flux_folder, "int8", cache=tmp_path)
    assert set(folder.iterdir()) == kept
