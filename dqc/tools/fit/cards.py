"""The card that a model must fit: one that is named, one that is only sized, or the one in this machine."""

from __future__ import annotations

import re

import torch
from pydantic import BaseModel

from dqc.backends import hardware
from dqc.errors import DqcError, suggest
from dqc.generation.offload import free_bytes
from dqc.io.sizes import parse_bytes

# Compute capability -> name -> GB. A card that is sold in several sizes has its smallest usual one.
CARDS = {
    (7, 0): {"v100": 16},
    (7, 5): {"t4": 16, "rtx2060": 6, "rtx2070": 8, "rtx2080": 8, "rtx2080ti": 11},
    (8, 0): {"a100": 40, "a30": 24},
    (8, 6): {"rtx3050": 8, "rtx3060": 12, "rtx3060ti": 8, "rtx3070": 8, "rtx3070ti": 8, "rtx3080": 10}
    | {"rtx3080ti": 12, "rtx3090": 24, "rtx3090ti": 24, "a10": 24, "a10g": 24, "a40": 48}
    | {"rtxa4000": 16, "rtxa5000": 24, "rtxa6000": 48},
    (8, 9): {"rtx4060": 8, "rtx4060ti": 8, "rtx4070": 12, "rtx4070super": 12, "rtx4070ti": 12, "rtx4070tisuper": 16}
    | {"rtx4080": 16, "rtx4080super": 16, "rtx4090": 24, "l4": 24, "l20": 48, "l40": 48, "l40s": 48, "rtx6000ada": 48},
    (9, 0): {"h100": 80, "h20": 96, "h200": 141},
    (10, 0): {"b200": 180},
    (12, 0): {"rtx5060": 8, "rtx5060ti": 8, "rtx5070": 12, "rtx5070ti": 16, "rtx5080": 16, "rtx5090": 32}
    | {"rtxpro6000": 96},
}


class Card(BaseModel):
    # What the model may use.
    vram_bytes: int
    name: str | None = None
    capability: tuple[int, int] | None = None

    @classmethod
    def of(cls, vram: int | str | None, name: str | None) -> Card:
        card = _named(name) if name is not None else None if vram is not None else _in_this_machine()
        if vram is None:
            assert card is not None
            return card
        if str(vram).strip().replace(".", "", 1).isdecimal() and float(vram) < 1000:
            raise DqcError(f"--vram {vram} has no unit. Write it like {str(vram).strip()}GB.")
        size = parse_bytes(str(vram))
        return cls(vram_bytes=size) if card is None else card.model_copy(update={"vram_bytes": size})


def _named(name: str) -> Card:
    """As people write it, and as nvidia-smi does: "4090", "NVIDIA GeForce RTX 4090", "A100-SXM4-80GB"."""
    known = {key: (capability, size) for capability, cards in CARDS.items() for key, size in cards.items()}
    size = re.search(r"(?<![a-z0-9])(\d+) ?gb", name.lower())
    words = re.findall(r"[a-z0-9]+", name.lower().replace(size[0], " ") if size else name.lower())
    key = "".join(word for word in words if not re.fullmatch(r"nvidia|geforce|tesla|pcie|nvl|(sxm|hbm)\d?e?", word))
    if (found := next((one for one in (key, f"rtx{key}") if one in known), None)) is None:
        raise DqcError(f"dqc knows no card {name!r}.{suggest(key, known)} Leave --card out, and pass --vram.")
    capability, usual = known[found]
    return Card(vram_bytes=(int(size[1]) if size else usual) * 10**9, name=found, capability=capability)


def _in_this_machine() -> Card:
    if (device := hardware.best_device()).type != "cuda":
        raise DqcError("There is no GPU here to ask. Pass its memory or its name, as in --vram 12GB or --card rtx4090.")
    device = torch.device("cuda", torch.cuda.current_device())
    capability = hardware.cuda_capability(device)
    return Card(vram_bytes=int(free_bytes(device)), name=hardware.describe(device), capability=capability)
