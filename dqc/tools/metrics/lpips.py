"""LPIPS as a metric."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dqc.errors import DqcError
from dqc.io.words import Network
from dqc.tools.metrics.base import Metric, MetricOptions, Unavailable

if TYPE_CHECKING:
    import torch

    from dqc.generation.media import Media
    from dqc.tools.metrics.perceptual import Lpips


class LpipsMetric(Metric):
    name, title = "lpips", "LPIPS"
    ideal, worst = 0, 10
    tolerance = 1e-6
    is_by_frame = True

    def __init__(self, model: Lpips | None = None) -> None:
        self._model = model
        self.setup = model and {"network": model.network, "size": model.size}

    def prepared(self, options: MetricOptions, device: torch.device, may_download: bool) -> Metric:
        from dqc.tools.metrics.backbone import HOW_TO_SUPPLY, find_backbone
        from dqc.tools.metrics.perceptual import Lpips

        network = None if options.lpips_network is None else Network.parse(options.lpips_network)
        try:
            if not (backbone := find_backbone(options.lpips_weights, may_download, network)):
                raise Unavailable(f"There is no LPIPS, because no weights for its backbone were found. {HOW_TO_SUPPLY}")
            return LpipsMetric(Lpips(backbone, options.lpips_size, device, network))
        except Unavailable as error:
            if network:
                raise DqcError(f"--lpips-network {network} cannot be used. {error}") from error
            raise

    def measure(self, reference: Media, candidate: Media) -> list[float]:
        assert self._model is not None
        return self._model(reference.frames, candidate.frames)
