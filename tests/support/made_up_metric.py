"""A metric that dqc does not have. Like dqc's, it imports neither torch nor numpy."""

from dqc.tools.metrics.base import Metric


class Tint(Metric):
    """How far the mean of the red channel moved. It applies only to square pictures."""

    name, title, unit = "tint", "Tint", " levels"
    ideal, worst = 0, 255
    decimals = 3

    def measure(self, reference, candidate):
        if reference.frames.shape[1] != reference.frames.shape[2]:
            return []
        return [abs(candidate.frames[..., 0].mean() - reference.frames[..., 0].mean())]
