"""Find the ImageNet weights that LPIPS runs on. The `lpips` package ships only its own small heads."""

from __future__ import annotations

import os
import threading
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import torch

from dqc.errors import DqcError
from dqc.io.text import StrPath

TORCHVISION_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
HUB_REPO, HUB_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
# Behind a firewall a request may hang rather than fail.
PROBE_SECONDS = 3
HOW_TO_SUPPLY = (
    f"Download {TORCHVISION_URL} on a machine that can, and name it with --lpips-weights or DQC_LPIPS_WEIGHTS."
)


def find_backbone(named: StrPath | None = None, download: bool = True) -> Path | None:
    """The file that the user names, else one in torchvision's or the hub's cache, else a download."""
    if named := named or os.environ.get("DQC_LPIPS_WEIGHTS"):
        return _named_file(Path(named).expanduser())
    torchvision_file = Path(torch.hub.get_dir(), "checkpoints", TORCHVISION_URL.rpartition("/")[2])
    if torchvision_file.is_file():
        return torchvision_file
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(HUB_REPO, HUB_FILE), str):
        return Path(cached)
    if not download or huggingface_hub.is_offline_mode():
        return None
    with suppress(OSError, RuntimeError):  # The hub is still to be tried.
        if _answers(lambda: urllib.request.urlopen(TORCHVISION_URL, timeout=PROBE_SECONDS).close()):
            torchvision_file.parent.mkdir(parents=True, exist_ok=True)
            digest = torchvision_file.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(TORCHVISION_URL, str(torchvision_file), digest, progress=False)
            return torchvision_file
    url = huggingface_hub.hf_hub_url(HUB_REPO, HUB_FILE)
    with suppress(Exception):  # The caller says that there is no backbone, and how to supply one.
        if _answers(lambda: huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)):
            return Path(huggingface_hub.hf_hub_download(HUB_REPO, HUB_FILE))
    return None


def _named_file(path: Path) -> Path:
    if not path.exists():
        raise DqcError(f"The LPIPS weights {path} do not exist. {HOW_TO_SUPPLY}")
    if path.is_file():
        return path
    files = [file for suffix in SUFFIXES for file in sorted(path.rglob(f"*{suffix}"))]
    if not files:
        raise DqcError(f"{path} holds no {' or '.join(SUFFIXES)} file for LPIPS. {HOW_TO_SUPPLY}")
    # Such a folder may be torch's whole cache.
    return max(files, key=lambda file: ("alex" in file.name.lower(), "vgg16" in file.name.lower()))


def _answers(request: Callable[[], object]) -> bool:
    """In a thread, because no socket timeout covers a name lookup."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):
            request()
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    return answered.is_set()
