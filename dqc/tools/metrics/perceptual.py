"""LPIPS, from the `lpips` package, on a backbone that is known to be trained."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from diffusers.models.modeling_utils import no_init_weights
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from dqc.errors import DqcError, first_line
from dqc.generation.frames import Frame, Frames
from dqc.generation.offload import free_bytes
from dqc.models.inventory import weight_bytes
from dqc.tools.metrics.backbone import HOW_TO_SUPPLY
from dqc.tools.metrics.base import Unavailable

# AlexNet's pooling leaves nothing of a smaller picture.
SMALLEST_SIDE = 64
# The shape of `features.0.weight` tells the networks apart.
NETWORKS: dict[tuple[int, ...], str] = {(64, 3, 11, 11): "alex", (64, 3, 3, 3): "vgg"}
# Freshly drawn weights are uniform or normal (kurtosis 1.8 or 3); training gives them heavy tails.
TRAINED_KURTOSIS = 3.5
# The network stays on the card beside the models, so it may take only this share of the free memory.
CARD_SHARE = 0.05


class Lpips:
    def __init__(
        self, backbone: Path, size: int | None = None, device: torch.device | str = "cpu", network: str | None = None
    ) -> None:
        """`size` resizes both pictures to that square first. `network` is the one that `backbone` must hold."""
        if size is not None and size < SMALLEST_SIDE:
            raise DqcError(f"LPIPS needs at least {SMALLEST_SIDE} px, not {size}. Published figures often use 256.")
        try:
            import lpips
        except (ImportError, RuntimeError) as error:  # A torchvision built for another torch raises the latter.
            raise Unavailable(
                f"The lpips package does not import ({first_line(error)}). Install lpips and a torchvision that "
                "matches your torch."
            ) from error
        weights = _read(backbone)
        self.network = NETWORKS.get(tuple(weights.get("features.0.weight", torch.empty(0)).shape), "")
        unfit = DqcError(f"{backbone} is not torchvision's AlexNet or VGG-16, with its key names. {HOW_TO_SUPPLY}")
        if not self.network:
            raise unfit
        if network not in (None, self.network):
            raise DqcError(f"{backbone} holds {self.network}, not {network}. Name other weights, or that network.")
        with warnings.catch_warnings(action="ignore"), no_init_weights():
            self._model = lpips.LPIPS(net=self.network, pnet_rand=True, verbose=False)
        # lpips calls torchvision's `features.3.weight` `slice2.3.weight`. Every value must be replaced.
        try:
            state = {name: weights["features." + name.partition(".")[2]] for name in self._model.net.state_dict()}
            self._model.net.load_state_dict(state)
        except (KeyError, RuntimeError) as error:
            raise unfit from error
        if not max(_kurtosis(tensor) for tensor in state.values() if tensor.ndim == 4) > TRAINED_KURTOSIS:
            raise DqcError(f"{backbone} holds untrained weights, whose scores would mean nothing. {HOW_TO_SUPPLY}")
        self.size, self._device = size, torch.device(device)

    @torch.no_grad()
    def __call__(self, reference: Frames, candidate: Frames) -> list[float]:
        if weight_bytes(self._model) > CARD_SHARE * free_bytes(self._device):
            self._device = torch.device("cpu")
        self._model.to(self._device)
        pairs = zip(reference, candidate, strict=True)
        return [self._model(self._prepare(a), self._prepare(b)).item() for a, b in pairs]

    def _prepare(self, frame: Frame) -> Tensor:
        picture = torch.tensor(frame, device=self._device).permute(2, 0, 1)[None].float() / 127.5 - 1
        growth = max(SMALLEST_SIDE / min(frame.shape[:2]), 1)
        size = (self.size, self.size) if self.size else tuple(round(side * growth) for side in frame.shape[:2])
        return picture if size == frame.shape[:2] else F.interpolate(picture, size, mode="bilinear", antialias=True)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # `weights_only` admits tensors and nothing that could run code.
        return {
            name: value for name, value in torch.load(path, "cpu", weights_only=True).items() if torch.is_tensor(value)
        }
    except Exception as error:  # Each reader has its own errors.
        raise DqcError(f"{path} does not hold plain weights ({first_line(error):.200}). {HOW_TO_SUPPLY}") from error


def _kurtosis(weights: Tensor) -> float:
    centered = weights.double() - weights.double().mean()
    return float(centered.pow(4).mean() / centered.square().mean().square())
