"""Global and shared memory. Every access is checked for bounds and alignment, and shared memory for races."""

import ctypes

import numpy as np

from tests.support.ptx.faults import Fault

# In memory and registers that were never written. It is NaN in FP8, and huge in the other floats.
POISON = 0x7F
WIDEST_ACCESS = 32


def _cells(array, size):
    """A view with one element for each `size` of the array's."""
    return array.view(f"V{size * array.itemsize}")


def _gather(array, cells, size):
    return array.reshape(-1, size).take(cells, axis=0)


def _scatter(array, cells, values):
    size = values.shape[-1]
    _cells(array, size).put(cells, _cells(np.ascontiguousarray(values), size))


def _check_alignment(addresses, size):
    if np.count_nonzero(addresses & (size - 1)):
        raise Fault("misaligned address")


class Span:
    """The bytes from a tensor's first element to its last."""

    def __init__(self, tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.start = tensor.data_ptr()
        self.stop = self.start + (last + 1) * tensor.element_size()
        # Widened to whole cells of any size. What that adds is never touched.
        self.origin = self.start - self.start % WIDEST_ACCESS
        length = -(-(self.stop - self.origin) // WIDEST_ACCESS) * WIDEST_ACCESS
        self.bytes = np.frombuffer((ctypes.c_uint8 * length).from_address(self.origin), "u1")


class GlobalMemory:
    """The tensors that a kernel was given. Addresses are the host's own."""

    def __init__(self, tensors):
        self.spans = [Span(tensor) for tensor in tensors if tensor.numel()]
        self.overwritten = []

    def read(self, addresses, size):
        """[addresses, size] bytes."""
        data = np.empty((len(addresses), size), "u1")
        for span, chosen, cells in self._locate(addresses, size):
            data[chosen] = _gather(span.bytes, cells, size)
        return data

    def write(self, addresses, data):
        size = data.shape[-1]
        for span, chosen, cells in self._locate(addresses, size):
            self.overwritten.append((span.bytes, cells, _gather(span.bytes, cells, size)))
            _scatter(span.bytes, cells, data[chosen])

    def commit(self):
        self.overwritten.clear()

    def roll_back(self):
        while self.overwritten:
            _scatter(*self.overwritten.pop())

    def _locate(self, addresses, size):
        if not len(addresses):
            return []
        _check_alignment(addresses, size)
        lowest, highest = int(addresses.min()), int(addresses.max())
        for span in self.spans:
            if span.start <= lowest and highest + size <= span.stop:
                return [(span, slice(None), (addresses - span.origin) // size)]
        insides = [(addresses >= span.start) & (addresses <= span.stop - size) for span in self.spans]
        if not np.any(insides, axis=0).all():
            raise Fault("global access out of bounds")
        pairs = zip(self.spans, insides, strict=True)
        return [(span, inside, (addresses[inside] - span.origin) // size) for span, inside in pairs]


class SharedMemory:
    """That of several thread blocks, end to end. An access names cells, which `locate` gives."""

    def __init__(self, blocks, size, warps):
        self.size = size
        self.stride = -(-size // WIDEST_ACCESS) * WIDEST_ACCESS
        self.bytes = np.full(blocks * self.stride, POISON, "u1")
        self.warp_set = np.min_scalar_type(2**warps - 1)
        self.synchronize()

    def synchronize(self):
        """At a barrier: what came before races with nothing after."""
        # For each byte, a bit for each warp that has touched it. Most phases never write, and need neither.
        self.writers = self.readers = None
        self.unmarked_reads = []

    def locate(self, blocks, addresses, size):
        _check_alignment(addresses, size)
        if addresses.max() + size > self.size:
            raise Fault("shared access out of bounds")
        return (blocks * self.stride + addresses) // size

    def read(self, warp, cells, size):
        self.check_written(warp, cells, size)
        self.unmarked_reads.append((warp, cells, size))
        return self.peek(cells, size)

    def write(self, warp, cells, data):
        """Warps may write the same value to the same place."""
        size = data.shape[-1]
        others = self._check_unread(warp, cells, size)
        writers = _gather(self.writers, cells, size)
        contested = writers & others
        if contested.any() and ((contested != 0) & (self.peek(cells, size) != data)).any():
            raise Fault("race: two warps write")
        _scatter(self.writers, cells, writers | ~others)
        self.poke(cells, data)

    def hand_to_copy_engine(self, warp, cells, size):
        """The cells hold poison until the copy lands. An mbarrier orders that, so no warp counts as their writer."""
        self._check_unread(warp, cells, size)
        _scatter(self.writers, cells, np.zeros(size, self.warp_set))
        self.poke(cells, np.full(size, POISON, "u1"))

    def peek(self, cells, size):
        return _gather(self.bytes, cells, size)

    def poke(self, cells, data):
        _scatter(self.bytes, cells, data)

    def check_written(self, warp, cells, size):
        if self.writers is not None:
            writers = _gather(self.writers, cells, size)
            if writers.any() and ((writers != 0) & (writers & (1 << warp) == 0)).any():
                raise Fault("race: read after another warp's write")

    def _check_unread(self, warp, cells, size):
        """Returns the set of the other warps."""
        if self.writers is None:
            self.writers, self.readers = np.zeros((2, len(self.bytes)), self.warp_set)
        while self.unmarked_reads:
            reader, read_cells, read_size = self.unmarked_reads.pop()
            _scatter(self.readers, read_cells, _gather(self.readers, read_cells, read_size) | (1 << reader))
        others = ~self.warp_set.type(1 << warp)
        if (_gather(self.readers, cells, size) & others).any():
            raise Fault("race: write after another warp's read")
        return others


def swizzle(addresses, width):
    """Where TMA and the tensor cores keep these bytes, in rows of `width` bytes. At 0, where they are."""
    return addresses ^ (addresses >> 7 & (width // 16 - 1)) << 4 if width else addresses
