"""A simulated CUDA device with real values, for a machine that has none.

    with simulated_card(capability=(8, 9), memory=10**7) as card:
        pipe = dqc.load(..., device="cuda")
        card.allocated, card.peak, card.syncs

It raises where CUDA would: on mixed devices, on a CPU generator, on `.numpy()`, and when `memory` is exceeded. It
counts the tensors that Python sees, not a kernel's own workspace. It does not cover `torch.compile`, autocast, NCCL,
or the timing of streams (only their order: see card_streams.py), and says nothing of speed.

Backends are offered by its capability, and the first that passes its check wins. Triton looks uninstalled, unless
`triton=True` executes dqc's kernels as PTX. `syncs` counts each line of code at which the host would wait.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from diffusers.utils import torch_utils

from dqc.backends import attention, choice, convolution
from dqc.kernels.fusion import check as fusion_check
from tests.support.card_streams import RaceError, Streams
from tests.support.card_tensors import CardMode, caller, during_backward, in_mode, is_on_card, tensors_in
from tests.support.cuda_matmuls import STAND_INS
from tests.support.ptx.launchers import MULTIPROCESSORS, SHARED_MEMORY, launching_ptx

# These libraries ask whether there is a GPU as they are imported, and would never forget the answer.
IMPORTED_FIRST = ("torch._dynamo", "accelerate.hooks", "diffusers.hooks", "peft", "transformers.modeling_utils")


@dataclass
class Card:
    capability: tuple[int, int]
    # Bytes. A test may lower it at any time.
    memory: int
    # The dtypes, and the names of the operators, that it refuses.
    lacks: frozenset = frozenset()
    allocated: int = 0
    peak: int = 0
    # Bytes that `.to` and `copy_` moved between the host and the card.
    transferred: int = 0
    # "what file:line" -> how often the host would have waited for the card there.
    syncs: Counter = field(default_factory=Counter)
    # Of Triton kernels and of torch's quantized matmuls, by name.
    launches: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.streams = Streams(self.sync)

    def take(self, nbytes):
        if self.allocated + nbytes > self.memory:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {nbytes} bytes. GPU 0 has a total capacity of {self.memory} "
                f"bytes, of which {self.memory - self.allocated} are free ({caller()})."
            )
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)

    def reset_peak(self, device=None):
        self.peak = self.allocated

    def sync(self, cause):
        self.syncs[f"{cause} {caller()}"] += 1


@contextmanager
def simulated_card(capability=(9, 0), memory=80 * 10**9, triton=False, lacks=()):
    """With `triton`, dqc's kernels are compiled for the card and run as PTX; without, Triton looks uninstalled.

    Nothing is timed: the first backend that passes its check wins, with its first tiling. Other projects' attention
    kernels are left out. Tensors that outlive the card are CPU tensors.
    """
    for module in IMPORTED_FIRST:
        import_module(module)
    card = Card(capability, memory, frozenset(lacks))
    replacements = {
        **{f"torch.cuda.{name}": value for name, value in _runtime(card).items()},
        **{name: _as_one_kernel(card, name, stand_in) for name, stand_in in STAND_INS.items()},
        "torch.accelerator.is_available": lambda: True,
        "torch.accelerator.current_accelerator": lambda check_available=False: torch.device("cuda"),
        "torch.accelerator.current_device_index": lambda: 0,
        "torch.accelerator.synchronize": card.streams.synchronize,
        "torch.accelerator.current_stream": lambda device=None: torch.cuda.current_stream(),
        "torch.accelerator.empty_cache": lambda: None,
        "torch.autograd._engine_run_backward": during_backward(card)(torch.autograd._engine_run_backward),
        # Checkpointing compares devices, which it reads once with the mode suspended and once without.
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": {"default": lambda x: (x.shape, x.dtype)},
        "torch.autograd.graph.saved_tensors_hooks.__init__": _hooks_in_mode(card),
        "threading.Thread._bootstrap_inner": in_mode(card, threading.Thread._bootstrap_inner),
        "dqc.backends.timing.seconds": lambda run, device: 1.0,
        "dqc.backends.attention.kernels.PEERS": (),
    }
    if not triton:
        replacements["dqc.backends.hardware.triton_version"] = lambda: None
    with ExitStack() as stack:
        if triton:
            stack.enter_context(_executed_launches(card))
        for target, value in replacements.items():
            stack.enter_context(patch(target, value))
        _forget_the_device()
        stack.callback(_forget_the_device)
        with CardMode(card):
            yield card
        if card.streams.races:
            raise RaceError(card.streams.races[0])


def _forget_the_device():
    choice.forget_choices()
    attention.forget_choices()
    convolution.forget_choices()
    fusion_check._verdicts.clear()
    # diffusers 0.40 has no TorchDeviceBackend.
    backend = getattr(torch_utils, "TorchDeviceBackend", None)
    (backend._detect_device_type if backend else torch_utils.get_device).cache_clear()


def _runtime(card):
    """What `torch.cuda` answers."""
    major, minor = card.capability

    def properties(device=None):
        return SimpleNamespace(
            name=f"Simulated card sm{major}{minor}",
            major=major,
            minor=minor,
            total_memory=card.memory,
            multi_processor_count=MULTIPROCESSORS,
            shared_memory_per_block_optin=SHARED_MEMORY[10 * major + minor],
        )

    def constant(value):
        return lambda *args, **kwargs: value

    idle = "_lazy_init", "empty_cache", "ipc_collect", "set_device", "manual_seed", "manual_seed_all", "set_rng_state"
    return {
        **dict.fromkeys(idle, constant(None)),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), constant(0)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: card.allocated),
        "is_available": constant(True),
        "device_count": constant(1),
        "is_bf16_supported": constant(major >= 8),
        "is_current_stream_capturing": constant(False),
        "Stream": card.streams.new,
        "current_stream": lambda device=None: card.streams.current,
        "stream": card.streams.using,
        # The card's random numbers are the CPU's.
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_device_capability": constant(card.capability),
        "get_device_properties": properties,
        "get_device_name": constant(properties().name),
        "synchronize": card.streams.synchronize,
        "mem_get_info": lambda device=None: (card.memory - card.allocated, card.memory),
        "max_memory_allocated": lambda device=None: card.peak,
        "reset_peak_memory_stats": card.reset_peak,
    }


def _as_one_kernel(card, name, stand_in):
    """The mode sees one operation, so the stand-in's temporaries take none of the card's memory."""

    def kernel(*args, **kwargs):
        if torch.overrides.has_torch_function(args[:1]):
            return torch.overrides.handle_torch_function(kernel, args[:1], *args, **kwargs)
        card.launches[name.rpartition(".")[2]] += 1
        with torch._C.DisableTorchFunction():
            return stand_in(*args, **kwargs)

    return kernel


def _hooks_in_mode(card):
    original = torch.autograd.graph.saved_tensors_hooks.__init__
    return lambda hooks, pack, unpack: original(hooks, in_mode(card, pack), in_mode(card, unpack))


def _executed_launches(card):
    def before_launch(name, arguments):
        card.launches[name] += 1
        # Inside a custom operator the mode is suspended, so what that allocates is not marked.
        if torch._C._len_torch_function_stack() and not all(map(is_on_card, tensors_in(*arguments))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    major, minor = card.capability
    return launching_ptx(10 * major + minor, before_launch=before_launch)
