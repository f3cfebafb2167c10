"""The metrics. Scores, gates, flags and reports know them only through this list."""

from dqc.tools.metrics.base import Metric
from dqc.tools.metrics.lpips import LpipsMetric
from dqc.tools.metrics.pixels import Alpha, Flicker, Psnr, Ssim
from dqc.tools.metrics.sound import Loudness, SoundDistance

# The first that an output has is its headline.
METRICS: list[Metric] = [
    LpipsMetric(),
    Ssim(),
    Psnr(),
    Flicker(),
    Alpha(),
    SoundDistance(),
    Loudness(),
]
