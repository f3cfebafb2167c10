"""Ways to run a quantized matmul, and the choice among them."""

from dqc.backends.base import Backend, Problem
from dqc.backends.choice import BACKENDS, choose, expected, native_methods, parse_pin, relative_time

__all__ = ["BACKENDS", "Backend", "Problem", "choose", "expected", "native_methods", "parse_pin", "relative_time"]
