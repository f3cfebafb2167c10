"""Tensors of the simulated card: CPU tensors whose storage is marked, and a mode that treats them as CUDA would.

The mark is on the storage, so views, tied weights, `Parameter.data` and autograd need no special care.
"""

import sys
from contextlib import contextmanager, nullcontext
from itertools import compress

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from dqc.generation import bf16

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# CUDA's caching allocator hands out multiples of this.
GRANULE = 512
WHERE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# Each needs values on the host: to return them, or to size its result.
READS_BACK = {"item", "tolist", "equal", "allclose", "nonzero", "masked_select", "unique", "bincount", "argwhere"}
READS_BACK |= {"__bool__", "__float__", "__int__", "__index__", "__contains__", "is_nonzero"}
UPLOADS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These read only the other tensor's shape or type.
MAY_MIX = {"view_as", "expand_as", "reshape_as", "result_type", "is_same_size", "__repr__", "__format__"}
UNTOUCHED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "is_set_to", "register_hook"}
UNTOUCHED |= {"dim", "size", "numel", "stride", "__len__", "is_floating_point", "is_contiguous", "element_size"}
UNTOUCHED |= {"grad", "backward"}
SIMULATION = ("card_tensors.py", "card_streams.py", "simulated_card.py")


class Allocation:
    """It lives in a storage's attributes, and so dies with it."""

    def __init__(self, card, nbytes):
        self.card, self.nbytes = card, 0
        self.made, self.last_copy = card.streams.current.enqueue(), None
        card.take(nbytes)
        self.nbytes = nbytes

    def __del__(self):
        self.card.allocated -= self.nbytes
        self.card.streams.check_free(self)


def _holder(tensor):
    """A wrapper subclass has no memory of its own, so it carries the mark itself."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_card(tensor):
    return hasattr(_holder(tensor), "allocation")


def place(tensor, card):
    holder = _holder(tensor)
    if not hasattr(holder, "allocation") and (holder is tensor or holder.device.type != "meta"):
        holder.allocation = Allocation(card, 0 if holder is tensor else -(-holder.nbytes() // GRANULE) * GRANULE)
    return tensor


def _pinned(tensor):
    _holder(tensor).is_page_locked = True
    return tensor


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def caller():
    """The nearest line outside torch and the simulation, as "package/file.py:line"."""
    frame = sys._getframe(1)
    while "/torch/" in (path := frame.f_code.co_filename) or path.endswith(SIMULATION):
        frame = frame.f_back
    return f"{path.rpartition('site-packages/')[2]}:{frame.f_lineno}"


def _mixed(name):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name}, {caller()})")


def _device_named(value):
    if isinstance(value, bool) or not isinstance(value, str | int | torch.device):
        return None
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return CUDA if device.type == "cuda" else device


class CardMode(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card
        self.widened = bf16.PRODUCTS if bf16.is_emulated(CPU, torch.bfloat16) else ()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answer = WHERE.get(getattr(func.__self__, "__name__", ""))
            return answer if answer is not None and is_on_card(args[0]) else func(*args)
        if name == "get_device" and is_on_card(args[0]):
            return CUDA.index
        if name in UNTOUCHED:
            return func(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as") or (name == "type" and args[1:]):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if name == "is_pinned":
            return hasattr(_holder(args[0]), "is_page_locked")
        if name == "record_stream":
            return None
        return self._compute(func, name, args, kwargs)

    def _move(self, name, tensor, *args, **kwargs):
        if name in ("cuda", "cpu"):
            target, args, kwargs = _device_named(name), (), {"non_blocking": kwargs.get("non_blocking", False)}
        elif args and isinstance(args[0], Tensor):
            target, args = CUDA if is_on_card(args[0]) else args[0].device, (args[0].dtype, *args[1:])
        elif name == "type":
            return place(tensor.type(*args, **kwargs), self.card) if is_on_card(tensor) else tensor.type(*args)
        elif args and (args[0] is None or _device_named(args[0])):
            target, args = _device_named(args[0]), args[1:]
        else:
            target = _device_named(kwargs.pop("device", None))
        was_on_card = is_on_card(tensor)
        goes_on_card = was_on_card if target is None else target == CUDA
        if goes_on_card != was_on_card and not (target and target.type == "meta"):
            kwargs["copy"] = True
            self.card.transferred += tensor.nbytes
            if not (kwargs.get("non_blocking") or args[1:2] == (True,)):
                self.card.sync("upload" if goes_on_card else "download")
        moved = tensor.to(CPU if goes_on_card else target, *args, **kwargs)
        # A Mac converts on the device, so it cannot even download into a dtype that it lacks.
        if goes_on_card or was_on_card:
            self._refuse_dtype(name, moved)
        return place(moved, self.card) if goes_on_card else moved

    def _refuse_dtype(self, name, tensor):
        # diffusers asks whether the device is a Mac's, which this one cannot pretend to be.
        if tensor.dtype in self.card.lacks and not caller().startswith("diffusers/"):
            raise TypeError(f"This device does not support {tensor.dtype} ({name}, {caller()})")

    def _follow_streams(self, name, operands, on_card, kwargs):
        streams = self.card.streams
        for operand in compress(operands, on_card):
            streams.check_use(_holder(operand).allocation)
        if name != "copy_" or len(operands) < 2:
            return
        target, source = operands
        if on_card[0] != on_card[1]:
            self.card.transferred += source.nbytes
        if not on_card[0]:
            streams.check_host_write(_holder(target))
        elif not on_card[1] and kwargs.get("non_blocking"):
            streams.upload(_holder(target).allocation, _holder(source))

    def _compute(self, func, name, args, kwargs):
        operands = list(tensors_in(*args, *kwargs.values()))
        on_card = [is_on_card(operand) for operand in operands]
        asked = _device_named(kwargs.get("device"))
        if asked is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
            asked = _device_named(_device.CURRENT_DEVICE)
        if kwargs.pop("pin_memory", None):
            return _pinned(func(*args, **kwargs))
        self._follow_streams(name, operands, on_card, kwargs)
        if asked == CUDA:
            kwargs["device"] = CPU
        if name in UPLOADS and asked is not None and on_card == [asked != CUDA]:
            return self._move("to", func(*args, **kwargs | {"device": CPU}), asked)
        goes_on_card = any(on_card) if asked is None else asked == CUDA
        if goes_on_card and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({name}, {caller()})")
        if goes_on_card and name in UPLOADS and not isinstance(args[name == "new_tensor"], Tensor):
            self.card.sync("upload")
        if any(on_card):
            self._enforce(name, operands, on_card, kwargs)
            goes_on_card &= on_card[0] or name not in ("copy_", "__getitem__", *MAY_MIX)
        if goes_on_card and func in self.widened and not torch.is_grad_enabled():  # Only to make tests quicker.
            result = bf16.WidenedProducts().__torch_function__(func, (), args, kwargs)
        else:
            result = func(*args, **kwargs)
        if goes_on_card:
            for tensor in tensors_in(result):
                self._refuse_dtype(name, tensor)
                # A host scalar that is changed in place, or passed through, stays where it is.
                if not any(tensor is operand for operand in operands):
                    place(tensor, self.card)
        return result

    def _enforce(self, name, operands, on_card, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:0 device type tensor to numpy ({caller()})")
        if name in self.card.lacks:
            raise NotImplementedError(f"The operator {name} is not implemented for this device ({caller()})")
        has_host_array = any(not on and t.ndim and not t.is_meta for t, on in zip(operands, on_card, strict=True))
        if name == "copy_":
            if on_card[0] != on_card[1] and not kwargs.get("non_blocking"):
                self.card.sync("copy")
        elif name in ("__getitem__", "__setitem__"):
            if not on_card[0] and name == "__getitem__" and any(index.ndim for index in operands[1:]):
                raise RuntimeError(f"indices should be either on cpu or on the same device as the tensor ({caller()})")
            if has_host_array or any(index.dtype == torch.bool for index in operands[1:] if name == "__getitem__"):
                self.card.sync("index")
        elif has_host_array and name not in MAY_MIX:
            raise _mixed(name)
        elif name in READS_BACK:
            self.card.sync(name)


class _Gradients(TorchDispatchMode):
    """Autograd's own operations never reach a function mode, so this marks and counts their results."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs or {})
        operands = list(tensors_in(*args))
        # While the function mode handles a call it is off the stack, and marks the result itself.
        if torch._C._len_torch_function_stack() and any(map(is_on_card, operands)):
            if any(isinstance(operand, nn.Parameter) and not is_on_card(operand) for operand in operands):
                raise _mixed(func.__name__)
            for tensor in tensors_in(result):
                place(tensor, self.card)
        return result


def in_mode(card, function):
    """For what runs in another thread, or is called back from inside an operation, where the mode is off."""

    def call(*args):
        is_on = any(isinstance(mode, CardMode) for mode in torch.overrides._get_current_function_mode_stack())
        with nullcontext() if is_on else CardMode(card):
            return function(*args)

    return call


@contextmanager
def during_backward(card):
    """torch suspends a function mode for a backward pass, in which checkpointed blocks run forward again."""
    with CardMode(card), _Gradients(card):
        yield
