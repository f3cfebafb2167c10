"""Fit smoothing, a low-rank branch, GPTQ's rounding and static scales to what a model really sees."""

from dqc.calibration.run import calibrated, calibrated_live

__all__ = ["calibrated", "calibrated_live"]
