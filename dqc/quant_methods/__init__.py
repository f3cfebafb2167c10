"""The numbers, in plain torch: what a quantized value is, and how a matrix becomes such values."""

from dqc.quant_methods.methods import METHODS, spec_for
from dqc.quant_methods.scheme import WHOLE, Quantized, Scheme
from dqc.quant_methods.spec import QuantSpec
from dqc.quant_methods.weight import Fields

__all__ = ["METHODS", "WHOLE", "Fields", "QuantSpec", "Quantized", "Scheme", "spec_for"]
