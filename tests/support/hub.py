"""A hub on the loopback interface, for the hub's real client. Each folder `owner/name` is a repository."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub

from dqc.tools.demo import TOY_FLUX

# It holds the toy.
REPOSITORY, COMMIT = "owner/model", "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(urlparse(self.path).path), self.server
        repository = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        folder = server.root / repository
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if path.startswith("/api/models/") and server.refusals:
            self.answer(server.refusals.pop(), b"busy")
        elif not files:
            self.answer(404, b"", **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/"):
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif (name := path.split("/", 5)[-1]) in files:
            server.asked.add(f"{repository}/{name}")
            if self.command == "GET" and "Range" not in self.headers:
                server.downloaded.add(f"{repository}/{name}")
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


@contextmanager
def serving(root, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.refusals = root, []
        # The files that were asked about in any way, and those that were fetched whole.
        server.asked, server.downloaded = set(), set()
        server.folder = shutil.copytree(TOY_FLUX, root / REPOSITORY)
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
        try:
            yield server
        finally:
            server.shutdown()
