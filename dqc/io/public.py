"""What dqc may pass on of the user's paths and URLs. All that it publishes or logs of them is made here."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PROTOCOL = re.compile(r"[A-Za-z][\w+.-]*(?=://|::)")
_URL = re.compile(r"([A-Za-z][\w+.-]{0,31})://\S+")
# At least two parts, which tells it from a tokenizer's "/" or a prompt's "/imagine".
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"(\[=,])(?:~|[A-Za-z]:)?(?:[/\\]+[^\s/\\'"(),]+){2,}""")


def public_name(name: str) -> str:
    """A hub id as it is; of a local path, the repository that the hub's cache holds there, or only its last part."""
    path = Path(os.path.expanduser(name))
    if not path.is_absolute() and not os.path.exists(path) and len(path.parts) == 2 and ".." not in path.parts:
        return name
    cached = (part.split("--")[1:] for part in path.parts if part.startswith("models--") and not os.path.isfile(path))
    return "/".join(next(cached, [Path(os.path.abspath(path)).name]))


def protocol_of(url: str) -> str | None:
    """None for a path. Any other part of a URL can hold a secret, and a password can hold any separator."""
    found = _PROTOCOL.match(url)
    return found[0] if found else None


def public_value(value: Any) -> Any:
    """JSON-like data, in which each path is one below the current folder or a bare name, and no URL has a secret."""
    if isinstance(value, Mapping):
        return {public_value(key): public_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public_value(item) for item in value]
    if not isinstance(value, str):
        return value
    path = Path(os.path.expanduser(value))
    if not path.is_absolute() and path.parts[:1] != ("..",):
        return without_secrets(value)
    path, here = Path(os.path.abspath(path)), Path.cwd()
    is_below = here in path.parents and here != Path(path.anchor)
    return str(path.relative_to(here)) if is_below else public_name(str(path))


def public_config(config: Any) -> Any:
    """diffusers and transformers note where they loaded a model or a tokenizer's files from, at any depth."""
    if isinstance(config, list):
        return [public_config(item) for item in config]
    if not isinstance(config, dict):
        return config
    return {
        key: public_name(value) if _is_noted_path(key, value) else public_config(value)
        for key, value in config.items()
        if not key.endswith("name_or_path") and not (key.endswith(("_file", "_dir")) and _is_absolute(value))
    }


def public_text(text: str) -> str:
    """For a note that quotes another library's error, which has no structure to go by."""
    return _ABSOLUTE_PATH.sub(lambda path: public_name(path[0].replace("\\", "/")), without_secrets(text))


def without_secrets(text: str) -> str:
    """Of a URL with a login or a query, only the protocol stays."""
    return _URL.sub(lambda url: f"{url[1]}://..." if "@" in url[0] or "?" in url[0] else url[0], text)


def _is_noted_path(key: str, value: object) -> bool:
    """A tokenizer's tokens and templates may look like anything."""
    is_text = key == "content" or key.endswith(("_token", "template"))
    return isinstance(value, str) and not is_text and _ABSOLUTE_PATH.match(value) is not None


def _is_absolute(value: object) -> bool:
    """On any system, since a config may come from another."""
    return isinstance(value, str) and re.match(r"(~|[A-Za-z]:)?[/\\]", value) is not None
