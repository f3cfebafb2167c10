"""dqc's layers inside vLLM's: each rank's share of a weight, filled as the server's loader hands over each tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from dqc.checkpoint.layout import disk_name
from dqc.errors import DqcError
from dqc.integrations.sharded import ShardedLinear
from dqc.models import structure
from dqc.quant_methods import QuantSpec

ShardId = str | int | tuple[int, ...] | None
# Omni's Wan insists that Q, K and V share one `mul_scale`. dqc's need not, so they also come under this name.
SMOOTHING_ALIAS = "smoothing_scale"


@dataclass(eq=False)
class DqcLinearMethod(LinearMethodBase):
    """The layer gets quantized storage at once, and an empty parameter for each name that a checkpoint uses.

    Those only catch the loader's calls. Each tensor is quantized or copied as it arrives, and then dropped.
    """

    prefix: str
    # Each way that a checkpoint may spell each part's name.
    checkpoint_names: list[str]
    specs: list[QuantSpec]
    is_stored: bool
    pin: tuple[str, ...]

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        sizes, device = (output_partition_sizes, input_size_per_partition), torch.get_default_device()
        layer.dqc = ShardedLinear(self.prefix, layer, self.specs, *sizes, self.is_stored, params_dtype, device)
        for linear in layer.dqc:
            linear.pin, linear.few_rows = self.pin, structure.is_modulation(self.prefix)
        for parameter in layer.dqc.parameters():
            parameter.is_checkpoint_optional = True
        numbers = range(len(self.specs))
        self.missing = {(number, field) for number in numbers for field in layer.dqc.fields_to_load(number)}
        for field in dict.fromkeys(field for _, field in sorted(self.missing)):
            names = ("mul_scale", SMOOTHING_ALIAS) if field == "mul_scale" else (disk_name(field, self.specs[0]),)
            for name in names:
                catcher: Any = nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
                catcher.weight_loader = partial(self._load, layer, field)
                catcher.is_checkpoint_optional = len(names) > 1
                layer.register_parameter(name, catcher)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.missing:
            number, field = min(self.missing)
            name = disk_name(field, self.specs[number])
            raise DqcError(f"The checkpoint has no {name} for part {number + 1} of {self.prefix}. Copy it again.")
        for linear in layer.dqc:
            linear.prepare(linear.weight_codes.device, linear.compute_dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.dqc.multiply(x, bias, tensor_model_parallel_all_gather)

    def _load(self, layer: Any, field: str, catcher: Tensor, loaded: Tensor, shard_id: ShardId = None) -> None:
        """`loaded` is whole, not yet split among the ranks. It may hold several parts, one below another."""
        if shard_id is None or isinstance(shard_id, tuple):
            numbers = list(shard_id or range(len(self.specs)))
        else:
            numbers = ["qkv".index(shard_id) if isinstance(shard_id, str) else shard_id]
        layer.dqc.load(field, loaded, numbers)
        self.missing -= {(number, field) for number in numbers}


class PlainLinearMethod(UnquantizedLinearMethod):
    """vLLM's own, except that it refuses codes, which it would cast to floats without a word."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Callable[..., None], **others: Any) -> None:
        def load(parameter: Tensor, loaded: Tensor, *shard_id: ShardId, **keys: Any) -> None:
            if loaded.itemsize == 1:
                raise DqcError(
                    f"{self.prefix} is quantized in the checkpoint, under a name that dqc cannot match to it. "
                    "Quantize the model again, ignoring that layer."
                )
            weight_loader(parameter, loaded, *shard_id, **keys)

        super().create_weights(layer, *sizes, weight_loader=load, **others)
