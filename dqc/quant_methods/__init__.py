"""The numbers, in plain torch: what a quantized value is, and how a matrix becomes such values."""

from dqc.quant_methods.methods import METHODS, QuantSpec, spec_for
from dqc.quant_methods.scheme import WHOLE, Quantized, Scheme

__all__ = ["METHODS", "WHOLE", "QuantSpec", "Quantized", "Scheme", "spec_for"]
