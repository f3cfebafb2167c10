"""Fit SmoothQuant's scales, SVDQuant's low-rank branch, GPTQ's rounding and static scales to what a model sees."""

from dqc.calibration.run import Fitted, FittedLayer, calibrate
from dqc.calibration.samples import CalibrationData, calibration_sampling

__all__ = ["CalibrationData", "Fitted", "FittedLayer", "calibrate", "calibration_sampling"]
