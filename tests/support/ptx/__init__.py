"""Execute the PTX that Triton emits for a card, on CPU tensors. docs/gpu-check.md says what that can show.

with executing_ptx(89) as launches:
    quantize(x, scheme)
launches[0].name, launches[0].ptx
"""

from tests.support.ptx.faults import Fault, Unsupported
from tests.support.ptx.launchers import executing_ptx

__all__ = ["Fault", "Unsupported", "executing_ptx"]
