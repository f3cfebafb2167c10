"""Find the ImageNet weights that LPIPS runs on. The `lpips` package ships only its own small heads."""

from __future__ import annotations

import os
import socket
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
TIMEOUT_SECONDS = 5
HOW_TO_SUPPLY = (
    f"Download {TORCHVISION_URL} (or for VGG, {HUB_FILE} of {HUB_REPO} on the hub) on a machine that can, and name it "
    "with --lpips-weights or DQC_LPIPS_WEIGHTS."
)


def find_backbone(named: StrPath | None = None, download: bool = True, network: str | None = None) -> Path | None:
    """The file that the user names, else one in torchvision's or the hub's cache, else a download."""
    if named := named or os.environ.get("DQC_LPIPS_WEIGHTS"):
        return _named_file(Path(named).expanduser(), network or "alex")
    sources = [fetch for name, fetch in (("alex", _alexnet), ("vgg", _vgg)) if network in (None, name)]
    for may_download in (False, True) if download and not huggingface_hub.is_offline_mode() else (False,):
        for fetch in sources:
            with suppress(Exception):  # Each client has its own. The caller says how to supply a backbone.
                return fetch(may_download)
    return None


def _alexnet(may_download: bool) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", TORCHVISION_URL.rpartition("/")[2])
    if may_download:
        path.parent.mkdir(parents=True, exist_ok=True)
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(before or TIMEOUT_SECONDS)  # torch's download takes no timeout of its own.
        try:
            torch.hub.download_url_to_file(TORCHVISION_URL, str(path), path.stem.rpartition("-")[2], progress=False)
        finally:
            socket.setdefaulttimeout(before)
    return path.resolve(strict=True)


def _vgg(may_download: bool) -> Path:
    return Path(
        huggingface_hub.hf_hub_download(
            HUB_REPO, HUB_FILE, local_files_only=not may_download, etag_timeout=TIMEOUT_SECONDS
        )
    )


def _named_file(path: Path, network: str) -> Path:
    if not path.exists():
        raise DqcError(f"The LPIPS weights {path} do not exist. {HOW_TO_SUPPLY}")
    if path.is_file():
        return path
    files = [file for suffix in SUFFIXES for file in sorted(path.rglob(f"*{suffix}"))]
    if not files:
        raise DqcError(f"{path} holds no {' or '.join(SUFFIXES)} file for LPIPS. {HOW_TO_SUPPLY}")
    # Such a folder may be torch's whole cache.
    return max(files, key=lambda file: (network in file.name.lower(), "vgg16" in file.name.lower()))
