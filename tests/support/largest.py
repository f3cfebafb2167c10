"""The most values that any tensor held while some code ran."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args, kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result
