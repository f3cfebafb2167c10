"""Split a request's time among its text encoders, its denoisers and its decoders."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import StrEnum

import torch
from torch import nn

from dqc.kernels.probation import synchronize
from dqc.models.components import Kind, kind_of


class Stage(StrEnum):
    TEXT_ENCODERS = "text encoders"
    # With the scheduler's work between its steps.
    DENOISER = "denoiser"
    DECODER = "decoder"


class Stopwatch:
    """A stage lasts until another begins, so a GPU is waited for only a few times in a request."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = {}
        self._device, self._since = device, 0.0
        self._stage: Stage | None = None

    def begin(self, stage: Stage | None) -> None:
        """With None, time that belongs to no stage."""
        if stage is not self._stage:
            synchronize(self._device)
            now = time.perf_counter()
            if self._stage is not None:
                self.seconds[self._stage.value] = self.seconds.get(self._stage.value, 0) + now - self._since
            self._stage, self._since = stage, now

    @contextmanager
    def watching(self, models: Mapping[str, nn.Module]) -> Iterator[None]:
        begin = torch.compiler.disable(self.begin)  # A user may have compiled a whole model, with its hooks.
        with ExitStack() as hooks:
            for module, stage in _entrances(models):
                hooks.enter_context(module.register_forward_pre_hook(lambda *unused, stage=stage: begin(stage)))
                if stage is Stage.DECODER:
                    hooks.enter_context(module.register_forward_hook(lambda *unused: begin(None)))
            yield
        self.begin(None)


def _entrances(models: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, Stage | None]]:
    for name, model in models.items():
        kind, parts = kind_of(name, model), dict(model.named_children())
        if kind is Kind.DENOISER:
            yield model, Stage.DENOISER
        elif kind is Kind.TEXT_ENCODER:  # A pipeline may call only the language model inside.
            yield from ((part, Stage.TEXT_ENCODERS) for part in (model, *parts.values()))
        elif kind is Kind.AUTOENCODER:
            yield parts.get("decoder", model), Stage.DECODER
            if "encoder" in parts:
                yield parts["encoder"], None
