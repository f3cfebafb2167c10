"""A client of the OpenAI-style route for pictures, which vLLM-Omni and others serve.

It talks to the one address that it is given: it follows no redirect, uses no proxy, and fetches no URL from an answer.
"""

from __future__ import annotations

import base64
import io
import json
import os
import re
import socket
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from dqc.errors import DqcError, RunError, first_line
from dqc.generation.frames import Frame
from dqc.generation.pictures import PICTURE_ERRORS, upright_8_bit
from dqc.io.public import public_text

# Not OPENAI_API_KEY, which would hand a key for one service to every other.
KEY_VARIABLE = "DQC_API_KEY"
MODELS, GENERATIONS = "/v1/models", "/v1/images/generations"
CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
VISIBLE_ASCII = re.compile(r"[!-~]+")
LONGEST_TIMEOUT = 24 * 3600
# An answer may hold this much text, and for each pixel a little more than 16-bit RGBA takes in base64.
TEXT_BYTES, PIXEL_BYTES = 1 << 20, 12
QUOTED_CHARACTERS = 300


def is_address(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class ImageApi:
    # It has no login, query or route, so it can be shown.
    address: str
    # In seconds, for the whole of one request.
    timeout: float
    key: str = field(default="", repr=False)

    @classmethod
    def at(cls, url: str, timeout: float) -> ImageApi:
        if re.search("[@?#]", url):
            raise DqcError(f"A server's address cannot hold a login or a query. Put its key in {KEY_VARIABLE}.")
        try:
            parts = urlsplit(url)
            is_sound = bool(VISIBLE_ASCII.fullmatch(url) and parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise DqcError("That is no server's address. Write http://HOST:PORT, such as http://localhost:8000.")
        if not 0 < timeout <= LONGEST_TIMEOUT:
            raise DqcError(f"The timeout cannot be {timeout:g}. Give seconds, above 0 and up to {LONGEST_TIMEOUT}.")
        if (key := os.environ.get(KEY_VARIABLE, "").strip()) and not VISIBLE_ASCII.fullmatch(key):
            raise DqcError(f"{KEY_VARIABLE} holds a space or a character that no key has. Set it to the key alone.")
        prefix = parts.path.rstrip("/").removesuffix(GENERATIONS).removesuffix("/v1")
        return cls(f"{parts.scheme}://{parts.netloc}{prefix}", timeout, key)

    def require_running(self) -> None:
        self._ask(MODELS, None, TEXT_BYTES)

    def picture(self, fields: Mapping[str, Any], width: int, height: int) -> Frame:
        """In RGBA."""
        form = {"n": 1, "size": f"{width}x{height}", "response_format": "b64_json", "output_format": "png"}
        answer = self._ask(GENERATIONS, {**fields, **form}, TEXT_BYTES + PIXEL_BYTES * width * height)
        try:
            (entry,) = json.loads(answer)["data"]
            content = base64.b64decode(entry["b64_json"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise RunError(
                f"{self.address} did not answer with one picture in b64_json, but with: {self._quoted(answer)}"
            ) from None
        try:
            with Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
                if picture.size != (width, height):
                    raise DqcError(
                        f"{self.address} made {picture.width}×{picture.height} px when asked for {width}×{height}. "
                        "Choose a size that it takes, with --arg width=... --arg height=..."
                    )
                return np.array(upright_8_bit(picture).convert("RGBA"))
        except PICTURE_ERRORS:
            raise RunError(
                f"{self.address} sent a picture that is no sound PNG. A lossy format would add an error of its own."
            ) from None

    def _ask(self, route: str, fields: Mapping[str, Any] | None, most_bytes: int) -> bytes:
        status, answer = self._exchange(route, fields, most_bytes + 1)
        if status == HTTPStatus.OK and len(answer) > most_bytes:
            raise RunError(f"{self.address} sent over {most_bytes:,} bytes, which is more than its answer can need.")
        if status == HTTPStatus.OK:
            return answer
        opening = f"{self.address}{route} answered {status}"
        if status < HTTPStatus.BAD_REQUEST:
            raise DqcError(f"{opening}, and dqc follows no redirect. Name the server's own address.")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise DqcError(f"{opening}. Set {KEY_VARIABLE} to the server's key.")
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            raise DqcError(f"{opening}. Name a server with OpenAI's routes, such as `vllm serve --omni`.")
        is_servers_fault = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
        raise (RunError if is_servers_fault else DqcError)(f"{opening}: {self._quoted(answer)}")

    def _exchange(self, route: str, fields: Mapping[str, Any] | None, read_bytes: int) -> tuple[int, bytes]:
        """The status, and the start of the answer."""
        parts = urlsplit(self.address)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        method, body = ("GET", None) if fields is None else ("POST", json.dumps(fields).encode())
        try:
            with closing(CONNECTIONS[parts.scheme](parts.netloc, timeout=self.timeout)) as connection:
                connection.connect()
                with _Deadline(connection.sock, self.timeout):
                    connection.request(method, parts.path + route, body, headers)
                    with connection.getresponse() as response:
                        return response.status, response.read(read_bytes)
        except TimeoutError:
            raise RunError(
                f"{self.address} did not answer within {self.timeout:g} s. Look at its log, or raise --timeout."
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = self._quoted(first_line(error).encode())
            raise RunError(f"Cannot reach {self.address} ({cause}). Is the server running there?") from None

    def _quoted(self, answer: bytes) -> str:
        """A server may repeat the key, and its text must not steer the terminal."""
        text = answer[:TEXT_BYTES].decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            document = json.loads(text)
            text = str(document["detail"] if "detail" in document else document["error"]["message"])
        if self.key:
            text = text.replace(self.key, "...")
        start = "".join(letter if letter.isprintable() else " " for letter in text[:QUOTED_CHARACTERS])
        return public_text(start).strip() or "nothing"


class _Deadline:
    """Cuts a connection when its time is up. A socket's own timeout starts again with every byte."""

    def __init__(self, connected: socket.socket, seconds: float) -> None:
        self.socket, self.has_passed = connected, False
        self.timer = threading.Timer(seconds, self._cut)

    def __enter__(self) -> None:
        self.timer.start()

    def __exit__(self, *error: object) -> None:
        self.timer.cancel()
        if self.has_passed:
            raise TimeoutError

    def _cut(self) -> None:
        self.has_passed = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
