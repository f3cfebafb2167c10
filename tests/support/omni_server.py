"""The real `vllm serve --omni`, on a CPU and on loopback."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from dqc.tools.demo import TOY_PROMPTS

PLUGINS = Path(__file__).with_name("omni_cpu")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 600


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def is_up(self):
        with suppress(OSError), OPENER.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def picture(self, **more):
        body = {"prompt": TOY_PROMPTS[0], "size": "64x64", "num_inference_steps": 4, "seed": 0} | more
        request = urllib.request.Request(
            f"{self.url}/v1/images/generations", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with OPENER.open(request, timeout=START_SECONDS) as response:
            return np.asarray(Image.open(io.BytesIO(base64.b64decode(json.load(response)["data"][0]["b64_json"]))))


@contextmanager
def served(folder, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")])),
        "OMNI_ON_CPU_RENDEZVOUS": str(folder / f"rendezvous-{port}"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--omni", "--host", "127.0.0.1", "--port", port]
    server = Server(port, folder / f"server-{port}.log")
    with server.log.open("w") as log:
        process = subprocess.Popen(
            list(map(str, [*command, *flags])), stdout=log, stderr=log, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not server.is_up():
            assert process.poll() is None, server.log.read_text()[-6000:]
            assert time.monotonic() < deadline, server.log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
