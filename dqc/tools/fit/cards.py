"""The card that a model must fit, with its host's memory: named, only sized, or the one in this machine."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from pydantic import BaseModel

from dqc.backends import hardware
from dqc.errors import DqcError, suggest
from dqc.generation.offload import free_bytes
from dqc.io.sizes import parse_bytes

# Compute capability -> name -> GB. A card that is sold in several sizes has its smallest usual one.
CARDS = {
    (7, 0): {"v100": 16},
    (7, 5): {"t4": 16, "rtx2060": 6, "rtx2070": 8, "rtx2070super": 8, "rtx2080": 8, "rtx2080ti": 11},
    (8, 0): {"a100": 40, "a30": 24},
    (8, 6): {"rtx3050": 8, "rtx3060": 12, "rtx3060ti": 8, "rtx3070": 8, "rtx3070ti": 8, "rtx3080": 10}
    | {"rtx3080ti": 12, "rtx3090": 24, "rtx3090ti": 24, "a10": 24, "a10g": 24, "a40": 48}
    | {"rtxa4000": 16, "rtxa5000": 24, "rtxa6000": 48},
    (8, 9): {"rtx4060": 8, "rtx4060ti": 8, "rtx4070": 12, "rtx4070super": 12, "rtx4070ti": 12, "rtx4070tisuper": 16}
    | {"rtx4080": 16, "rtx4080super": 16, "rtx4090": 24, "l4": 24, "l20": 48, "l40": 48, "l40s": 48, "rtx6000ada": 48},
    (9, 0): {"h100": 80, "h20": 96, "h200": 141},
    (10, 0): {"b200": 180},
    (12, 0): {"rtx5050": 8, "rtx5060": 8, "rtx5060ti": 8, "rtx5070": 12, "rtx5070ti": 16, "rtx5080": 16}
    | {"rtx5090": 32, "rtxpro6000": 96},
}
# Most have less memory than the desktop card of the same number.
LAPTOP_CARDS = {
    (7, 5): {"rtx2060": 6, "rtx2070": 8, "rtx2070super": 8, "rtx2080": 8},
    (8, 6): {"rtx2050": 4, "rtx3050": 4, "rtx3050ti": 4, "rtx3060": 6, "rtx3070": 8, "rtx3070ti": 8, "rtx3080": 8}
    | {"rtx3080ti": 16},
    (8, 9): {"rtx4050": 6, "rtx4060": 8, "rtx4070": 8, "rtx4080": 12, "rtx4090": 16},
    (12, 0): {"rtx5050": 8, "rtx5060": 8, "rtx5070": 8, "rtx5070ti": 12, "rtx5080": 16, "rtx5090": 24},
}
KNOWN = {
    name + suffix: (capability, gigabytes)
    for suffix, table in (("", CARDS), ("laptop", LAPTOP_CARDS))
    for capability, cards in table.items()
    for name, gigabytes in cards.items()
}
LAPTOP_WORDS = re.compile(r"laptop|mobile|notebook|max-?q")
IDLE_WORDS = re.compile(r"nvidia|geforce|tesla|gpu|with|design|pcie|nvl|(sxm|hbm)\d?e?")
SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d+) ?gb")
# A container's limit, under cgroups 2 and 1. psutil sees only the whole machine.
MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Card(BaseModel):
    # What the model may use.
    vram_bytes: int
    name: str | None = None
    capability: tuple[int, int] | None = None
    # Of the host. None: it is not known, and limits nothing.
    ram_bytes: int | None = None
    is_here: bool = False

    @classmethod
    def of(cls, vram: int | str | None, name: str | None, ram: int | str | None = None) -> Card:
        """What is not said is taken from this machine, if its GPU could be the card that is meant."""
        vram_bytes, ram_bytes = _size("--vram", vram), _size("--ram", ram)
        device = hardware.best_device()
        has_gpu = device.type == "cuda"
        if name is not None:
            card = _named(name, vram_bytes)
            if has_gpu and _key(name) == _key(hardware.describe(device)):
                card.ram_bytes, card.is_here = free_ram_bytes(), True
        elif has_gpu and (vram_bytes or 0) <= torch.cuda.mem_get_info(device)[1]:
            card = cls.here(device, vram_bytes)
        elif vram_bytes:
            card = cls(vram_bytes=vram_bytes)
        else:
            raise DqcError("There is no GPU here to ask. Pass its memory or name, as in --vram 12GB or --card rtx4090.")
        card.ram_bytes = ram_bytes or card.ram_bytes
        return card

    @classmethod
    def here(cls, device: torch.device, vram_bytes: int | None = None) -> Card:
        """That CUDA device, with the memory that is free now."""
        return cls(
            vram_bytes=vram_bytes or max(int(free_bytes(device)), 1),
            name=hardware.describe(device),
            capability=hardware.cuda_capability(device),
            ram_bytes=free_ram_bytes(),
            is_here=True,
        )

    @property
    def has_triton(self) -> bool:
        """Whether dqc's own kernels run. Triton is installed with dqc wherever CUDA is."""
        if self.is_here and hardware.triton_version() is None:
            return False
        return self.capability is None or self.capability >= (8, 0)

    def notes(self) -> list[str]:
        if self.capability is not None:
            return []
        if self.name is None:
            return ["Pass --card to see which formats are native on it. The others save memory, but not time."]
        return [f"dqc knows no card {self.name!r}, so only its memory counts.{suggest(_key(self.name), KNOWN)}"]


def free_ram_bytes() -> int:
    sizes = [psutil.virtual_memory().available]
    for file in MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            sizes.append(int(file.read_text()))
    return int(min(sizes))


def _size(flag: str, given: int | str | None) -> int | None:
    if given is None:
        return None
    text = str(given).strip()
    if text.replace(".", "", 1).isdecimal() and float(text) < 4096:
        raise DqcError(f"{flag} {text} has no unit. Write it like {text}GB.")
    return parse_bytes(text)


def _key(name: str) -> str:
    """As people write it, and as nvidia-smi does: "4090", "NVIDIA GeForce RTX 4090 Laptop GPU", "A100-SXM4-80GB"."""
    rest, laptop_words = LAPTOP_WORDS.subn(" ", SIZE_IN_NAME.sub(" ", name.lower()))
    key = "".join(word for word in re.findall(r"[a-z0-9]+", rest) if not IDLE_WORDS.fullmatch(word))
    if laptop_words:
        key += "laptop"
    # Some were only ever sold in laptops.
    spellings = key, f"rtx{key}", f"{key}laptop", f"rtx{key}laptop"
    return next((spelling for spelling in spellings if spelling in KNOWN), key)


def _named(name: str, vram_bytes: int | None) -> Card:
    if vram_bytes is None and (size := SIZE_IN_NAME.search(name.lower())):
        vram_bytes = parse_bytes(size[0])
    if (key := _key(name)) in KNOWN:
        capability, gigabytes = KNOWN[key]
        return Card(vram_bytes=vram_bytes or gigabytes * 10**9, name=key, capability=capability)
    if vram_bytes is None:
        raise DqcError(f"dqc knows no card {name!r}.{suggest(key, KNOWN)} For any other, add its memory: --vram 12GB.")
    return Card(vram_bytes=vram_bytes, name=name)
