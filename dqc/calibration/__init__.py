"""Fit SmoothQuant's scales, SVDQuant's low-rank branch, GPTQ's rounding and static scales to what a model sees."""

from dqc.calibration.run import CalibrationData, Fitted, FittedLayer, calibrate, calibration_sampling

__all__ = ["CalibrationData", "Fitted", "FittedLayer", "calibrate", "calibration_sampling"]
