"""Quantize diffusion models as they load, compile their blocks, and measure what changed.

The names here are the public API, which later releases keep. The modules beneath are private, and may change.
"""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so that `dqc --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
