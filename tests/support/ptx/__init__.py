"""Execute the PTX that Triton emits for a card, on CPU tensors and through dqc's own launchers.

    with executing_ptx(89) as launches:
        quantize(x, scheme)
    launches[0].name, launches[0].ptx

Each warp runs until it must wait, and every asynchronous copy or product completes as late as it may. The executor is
itself tested on kernels from torchao, SageAttention and Triton, which must pass, and on damaged PTX, which must fail.

For the shapes that are run, it shows:

- wrong values, under IEEE rounding and that of each conversion, and outputs that were never written;
- accesses that are misaligned, or outside every tensor;
- a missing wait or barrier, a deadlock, and races between warps in shared memory.

It cannot show:

- speed, or what ptxas does to the PTX, such as fusing a multiply and an add;
- a stray access that lands in another argument, or between a view's rows;
- a missing proxy fence, or races within a warp, between blocks or in tensor memory;
- the last bits of `.approx` instructions, or the FP8 adder's truncation.

It runs nothing of cuBLAS or CUTLASS. Clusters and warp specialization are not modelled, and an instruction that it does
not know raises. The tensor cores' layouts follow NVIDIA's PTX manual and agree with what Triton emits; they have not
been compared with a card.
"""

from tests.support.ptx.faults import Fault, Unsupported
from tests.support.ptx.launchers import executing_ptx

__all__ = ["Fault", "Unsupported", "executing_ptx"]
