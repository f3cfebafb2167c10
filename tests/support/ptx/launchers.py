"""dqc's launchers on a card whose kernels run in the executor."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch

from dqc.backends import hardware

# Of one thread block, by capability. Consumer cards have 99 kB.
SHARED_MEMORY = defaultdict(lambda: 99 << 10, {75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 100: 227 << 10})
# So few that a persistent kernel's programs take several tiles each.
MULTIPROCESSORS = 2


class NoSuchTiling(Exception):
    pass


@contextmanager
def executing_ptx(capability, tiling=0, **options):
    """CPU tensors count as those of a card, such as 89. Yields the list of launches.

    `tiling` numbers a matmul's tiling among those that fit, and None leaves that to the autotuner. `options` are those
    of `driver.Options`. New tensors hold NaN, so an output that is not written shows, unless `last_blocks` is given.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(hardware, cuda_capability=lambda device: divmod(capability, 10)))
        if not options.get("last_blocks"):
            stack.enter_context(_poisoning_new_tensors())
        yield stack.enter_context(launching_ptx(capability, tiling, **options))


@contextmanager
def launching_ptx(capability, tiling=0, **options):
    """As `executing_ptx`, but backends still refuse a CPU."""
    from dqc.kernels.gpu import launch
    from tests.support.ptx.driver import Options, ptx_driver

    card = launch.Card(f"Simulated card sm{capability}", capability, MULTIPROCESSORS, SHARED_MEMORY[capability])

    with (
        mock.patch.multiple(launch, _calls={}, _cards=defaultdict(lambda: card)),
        nullcontext() if tiling is None else pinned_tiling(tiling),
        ptx_driver(capability, card.shared_bytes, Options(**options)) as launches,
    ):
        yield launches


@contextmanager
def pinned_tiling(number):
    """On a real card too. It raises NoSuchTiling where fewer fit."""
    from dqc.kernels.gpu import launch, tiling

    def untuned(kernel, tilings, constants, *arguments):
        out, rows, channels, *_ = arguments
        card = launch.card_of(out.device)
        fitting = [candidate for candidate in tilings if candidate.needs <= card.shared_bytes]
        if number >= len(fitting):
            raise NoSuchTiling
        chosen = fitting[number]
        return launch.bind(kernel, chosen.grid(rows, channels, card), arguments, constants | chosen.constants())

    with mock.patch.object(tiling, "fastest", untuned), mock.patch.object(launch, "_calls", {}):
        yield


@contextmanager
def _poisoning_new_tensors():
    """torch fills them in its deterministic mode. The public switch would also import and change Inductor."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
