"""The simulated card's streams. Everything runs at once, but a copy that only luck would order on a card raises.

A clock maps each stream to how many of its operations are known to be over. Only `copy_` is followed across streams.
"""

from collections import Counter
from contextlib import contextmanager


class RaceError(RuntimeError):
    pass


class Event:
    def __init__(self, streams, clock):
        self.streams, self.clock = streams, Counter(clock)

    def synchronize(self):
        self.streams.on_sync("event")
        self.streams.host |= self.clock


class Stream:
    cuda_stream = 0

    def __init__(self, streams):
        self.streams, self.clock = streams, Counter()

    def enqueue(self):
        """The new operation, as (stream, its number)."""
        self.clock[self] += 1
        return self, self.clock[self]

    def comes_after(self, operation):
        stream, number = operation
        return max(self.clock[stream], self.streams.host[stream]) >= number

    def record_event(self):
        return Event(self.streams, self.clock)

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        self.streams.on_sync("stream")
        self.streams.host |= self.clock


class Streams:
    def __init__(self, on_sync):
        self.on_sync, self.host = on_sync, Counter()
        self.all = []
        self.default = self.current = self.new()
        # Found where nothing can be raised.
        self.races = []

    def new(self, device=None):
        self.all.append(Stream(self))
        return self.all[-1]

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def synchronize(self, device=None):
        self.on_sync("synchronize")
        for stream in self.all:
            self.host |= stream.clock

    def has_unawaited_copy(self):
        return not all(self.default.comes_after((stream, stream.clock[stream])) for stream in self.all)

    def check_use(self, allocation):
        if allocation.last_copy and not self.current.comes_after(allocation.last_copy):
            raise RaceError("A tensor is used before the copy into it is known to be over.")

    def check_free(self, allocation):
        owner, _ = allocation.made
        if allocation.last_copy and not owner.comes_after(allocation.last_copy):
            self.races.append("A tensor was freed before the copy into it was known to be over.")

    def check_host_write(self, storage):
        stream, number = getattr(storage, "last_upload", (None, 0))
        if self.host[stream] < number:
            raise RaceError("Pinned memory is overwritten before the copy out of it is known to be over.")

    def upload(self, allocation, storage):
        """An asynchronous copy from that storage of the host."""
        if not self.current.comes_after(allocation.made):
            raise RaceError("A copy writes memory that another stream's queued kernels may still use.")
        if getattr(storage, "is_page_locked", False):
            allocation.last_copy = storage.last_upload = self.current.enqueue()
        else:  # The host waits until CUDA has read pageable memory.
            self.on_sync("pageable copy")
            allocation.last_copy = self.current.enqueue()
