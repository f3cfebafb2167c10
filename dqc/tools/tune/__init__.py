"""Find the smallest recipe that meets a quality budget."""

from dqc.tools.tune.run import tune

__all__ = ["tune"]
