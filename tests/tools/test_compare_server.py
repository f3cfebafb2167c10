"""`compare` against a server on loopback. tests/vllm does the same with vLLM-Omni's."""

import base64
import io
import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import Image

import dqc
from dqc.errors import RunError
from dqc.generation.generator import Generator
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.runs.image_api import GENERATIONS, KEY_VARIABLE, MODELS, ImageApi
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES

KEY = "sesame-42"
SIZE = {"height": 64, "width": 64}
pytestmark = pytest.mark.usefixtures("with_lpips")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers), None))
        self.reply(self.server.listing_status, {"data": []})

    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, dict(self.headers), fields))
        with suppress(OSError):  # The client may hang up.
            self.server.answer(self, fields)

    def reply(self, status, document, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(document if isinstance(document, bytes) else json.dumps(document).encode())

    def log_message(self, *unused):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.listing_status, server.stopping = 200, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.stopping.set()
        server.shutdown()


def holding(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}


def drawing(recipe=None, added_to_seed=0):
    pipeline = dqc.load(TOY_FLUX, recipe)

    def answer(handler, fields):
        width, height = map(int, fields["size"].split("x"))
        generator = torch.Generator(fields["generator_device"]).manual_seed(fields["seed"] + added_to_seed)
        steps = fields["num_inference_steps"]
        arguments = {"width": width, "height": height, "num_inference_steps": steps, "generator": generator}
        handler.reply(200, holding(pipeline(fields["prompt"], **arguments).images[0]))

    return answer


@pytest.mark.slow
def test_a_server_scores_as_its_recipe_does_and_its_key_stays_out_of_the_report(server, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    server.answer, address = drawing("mxfp4"), f"{server.url}/behind/a/proxy"
    flags = ["--steps", 2, "--prompt", TOY_PROMPTS[0], "--seeds", 2, "--arg", "height=48", "--arg", "width=64"]
    result = dqc_command("compare", TOY_FLUX, "mxfp4", f"{address}/v1/", *flags, "--json", "-o", tmp_path / "out")
    report = json.loads(result.stdout)
    local, served = report["candidates"]
    assert [sample["psnr"] for sample in served["samples"]] == [sample["psnr"] for sample in local["samples"]]
    assert served["psnr"]["max"] < 50
    for unknown in ("speedup", "weight_bytes", "dtype", "eager", "trajectory"):
        assert served[unknown] is None
    assert any("for a picture" in note for note in report["notes"])
    assert not report["warnings"]
    assert [route for route, _, _ in server.requests] == [f"/behind/a/proxy{r}" for r in (MODELS, *[GENERATIONS] * 2)]
    assert {headers["Authorization"] for _, headers, _ in server.requests} == {f"Bearer {KEY}"}
    assert server.requests[1][2]["guidance_scale"] == 3.5
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "out").glob("report.*"))


@pytest.mark.slow
def test_a_server_that_draws_from_other_noise_is_pointed_out(server):
    server.answer = drawing(added_to_seed=100)
    report = dqc.compare(TOY_FLUX, server.url, TOY_PROMPTS[:3], steps=2, arguments=SIZE)
    assert "as far from the reference as another seed" in report.warnings[0]


@pytest.mark.slow
def test_a_run_that_failed_keeps_no_picture_of_the_servers(server, tmp_path):
    def fail_at_the_second(handler, fields):
        coarse(handler, fields) if len(server.requests) < 3 else handler.reply(500, {"detail": "out of memory"})

    options = {"prompts": TOY_PROMPTS[:2], "steps": 2, "arguments": SIZE, "probes": 0, "out": tmp_path / "out"}
    coarse, server.answer = drawing("mxfp4"), fail_at_the_second
    with pytest.raises(RunError, match="500: out of memory"):
        dqc.compare(TOY_FLUX, server.url, **options)
    assert not (tmp_path / "out" / "report.json").exists()
    server.answer = drawing()
    assert dqc.compare(TOY_FLUX, server.url, **options).candidates[0].psnr.min == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": ":shift=2"}, "Leave --scheduler out"),
        ({"arguments": {"max_sequence_length": 16}}, "cannot be given max_sequence_length"),
        ({"timeout": 0}, "timeout cannot be 0"),
        ({}, f"401. Set {KEY_VARIABLE}"),
    ],
)
def test_what_cannot_work_is_refused_before_the_reference_is_run(server, options, message, monkeypatch):
    monkeypatch.setattr(Generator, "generate", None)
    server.listing_status = 401
    with pytest.raises(dqc.DqcError, match=message):
        dqc.compare(TOY_FLUX, server.url, TOY_PROMPTS[:1], **options)


def test_a_video_model_is_refused(server):
    from diffusers import WanPipeline

    pipeline = WanPipeline(None, None, None, None, FAMILIES["Wan 2.1"].build())
    with pytest.raises(dqc.DqcError, match="compare the folders"):
        dqc.compare(pipeline, server.url, TOY_PROMPTS[:1])


@pytest.mark.parametrize(
    "form", ["http://me:{}@127.0.0.1:9", "http://127.0.0.1:9/?key={}", "http://127.0.0.1:9#{}", "http://127.0.0.1:{}"]
)
def test_a_secret_in_an_address_is_refused_and_not_repeated(form):
    with pytest.raises(dqc.DqcError, match="server's address") as refusal:
        dqc.compare(TOY_FLUX, form.format(KEY), TOY_PROMPTS[:1])
    assert KEY not in str(refusal.value)


def test_a_key_that_would_add_a_header_is_refused(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\r\nHost: other")
    with pytest.raises(dqc.DqcError, match="the key alone"):
        ImageApi.at(server.url, 5)


def endless(handler, fields):
    handler.reply(200, b"")
    while True:
        handler.wfile.write(b" " * 65536)


def trickling(start):
    def answer(handler, fields):
        handler.wfile.write(start)
        while not handler.server.stopping.wait(0.01):
            handler.wfile.write(b"a")

    return answer


def replying(*reply, **headers):
    return lambda handler, fields: handler.reply(*reply, **headers)


GREY = Image.new("RGB", (8, 8), "grey")
CUT_SHORT = {"data": [{"b64_json": holding(GREY)["data"][0]["b64_json"][:64]}]}
# What the server does -> the message, and whether the user's input is at fault.
FAULTS = {
    "a redirect": (replying(307, {}, Location="/elsewhere"), "follows no redirect", True),
    "a refusal": (replying(400, {"error": {"message": "too many steps"}}), "400: too many steps$", True),
    "no route": (replying(404, b"<html>"), "OpenAI's routes", True),
    "the key repeated": (replying(500, {"detail": f"bad\x1b[2J {KEY}"}), r"500: bad \[2J \.\.\.$", False),
    "a page": (replying(200, b"<html>" * 1000), "but with: (<html>){50}$", False),
    "deep JSON": (replying(200, b"[" * 100_000), "one picture", False),
    "a link": (replying(200, {"data": [{"url": "/picture.png", "b64_json": None}]}), "one picture", False),
    "two pictures": (replying(200, {"data": holding(GREY)["data"] * 2}), "one picture", False),
    "a JPEG": (replying(200, holding(GREY, "JPEG")), "no sound PNG", False),
    "half a PNG": (replying(200, CUT_SHORT), "no sound PNG", False),
    "another size": (replying(200, holding(GREY.resize((8, 16)))), "made 8×16 px", True),
    "no end": (endless, "more than its answer can need", False),
    "hanging up": (lambda handler, fields: None, "Cannot reach", False),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_answer_gets_a_message_and_no_second_request(server, fault, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    server.answer, message, is_bad_input = FAULTS[fault]
    with pytest.raises(dqc.DqcError, match=message) as refusal:
        ImageApi.at(server.url, 60).picture({}, 8, 8)
    assert isinstance(refusal.value, RunError) != is_bad_input
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler, fields: handler.server.stopping.wait(),
        trickling(b"HTTP/1.0 200 OK\r\nName: "),
        trickling(b"HTTP/1.0 200 OK\r\n\r\n"),
    ],
    ids=["silence", "slow headers", "slow body"],
)
def test_the_timeout_covers_the_whole_answer(server, answer):
    server.answer = answer
    with pytest.raises(RunError, match="raise --timeout"):
        ImageApi.at(server.url, 0.1).picture({}, 8, 8)


def test_a_port_that_nobody_serves_is_named():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        with pytest.raises(RunError, match=f"Cannot reach {address}"):
            ImageApi.at(address, 5).require_running()
