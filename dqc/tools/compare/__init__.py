"""Measure candidates against the unquantized model."""

from dqc.tools.compare.folders import compare_folders
from dqc.tools.compare.run import compare

__all__ = ["compare", "compare_folders"]
