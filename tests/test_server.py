"""examples/server.py, as its own process, driven by OpenAI's client."""

import base64
import io
import json
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import psutil
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from dqc.tools.demo import TOY_PROMPTS
from tests.support.models import toy

SIZES = ("64x64", "32x48", "48x32", "32x32", "32x64")


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return json.load(response)


@pytest.fixture
def server(tmp_path):
    pipe = toy(dtype="float32")  # Many CPUs are slow at BF16, and one kind of block is half the compiling.
    del pipe.transformer.transformer_blocks[:]
    pipe.transformer.register_to_config(num_layers=0)
    pipe.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = json.dumps({"max_sequence_length": 16, "num_inference_steps": 1})
    flags = "--recipe", "int8", "--size", "64x64", "--arguments", arguments, "--port", str(port)
    process = subprocess.Popen([sys.executable, "examples/server.py", str(tmp_path), *flags])
    try:
        deadline = time.monotonic() + 600
        while not (listening := [c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
        yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_200_mixed_requests_from_8_threads(server):
    url, process = server
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    graphs = get(f"{url}/health")["graphs"]

    def request(number):
        size, seed = SIZES[number % 5], number % 2
        picture = client.images.generate(prompt=TOY_PROMPTS[0], size=size, extra_body={"seed": seed}).data[0].b64_json
        assert "{}x{}".format(*Image.open(io.BytesIO(base64.b64decode(picture))).size) == size
        return picture

    with ThreadPoolExecutor(8) as pool:
        pictures = list(pool.map(request, range(80)))
        settled = process.memory_info().rss
        pictures += pool.map(request, range(80, 200))
    assert process.memory_info().rss < settled + 30e6
    assert pictures == pictures[:10] * 20
    assert len(set(pictures)) == 10
    assert get(f"{url}/health/generate") == {"status": "ok"}
    assert get(f"{url}/health")["graphs"] == graphs > 0
    refusals = {"size": "65x64", "n": 0, "response_format": "url", "quality": "hd", "style": "vivid", "model": "other"}
    for field, value in refusals.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            client.images.generate(prompt="a circle", **{field: value})
        assert (refusal.value.type, field in refusal.value.body["message"]) == ("invalid_request_error", True)
    nulls = dict.fromkeys(("n", "size", "model", "style", "response_format"))
    (picture,) = client.images.generate(prompt="a circle", output_format="webp", **nulls).data
    assert Image.open(io.BytesIO(base64.b64decode(picture.b64_json))).format == "WEBP"


@pytest.mark.slow
def test_the_health_check_runs_the_steps_that_a_recipe_lists_and_no_error_names_the_models_folder(monkeypatch):
    monkeypatch.setattr("dqc.compile_blocks", lambda pipe: SimpleNamespace(graphs=0))
    pipe = toy({"method": "none", "step_cache": [0, 3]}, dtype="float32")
    arguments = {"num_inference_steps": 4, "max_sequence_length": 16}
    client = TestClient(runpy.run_path("examples/server.py")["create_app"](pipe, "32x32", arguments, "/home/alice/m"))
    assert client.get("/health/generate").status_code == 200
    refusal = client.post("/v1/images/generations", json={"prompt": "a circle", "model": "other"})
    assert refusal.status_code == 400
    assert "alice" not in refusal.text
