"""What dqc adds to vLLM-Omni's pipeline loader.

Omni asks a quantization method only about the layers that its own models offer, and reads every other tensor as a
plain weight. It has no public hook for those, so two of its loader's methods are wrapped. Loads that involve nothing
of dqc's pass through unchanged. This file can go when Omni lets a plugin adapt a checkpoint's tensors.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

from dqc.errors import DqcError
from dqc.integrations import pretrained
from dqc.integrations.vllm import omni_attention
from dqc.integrations.vllm.config import DqcQuantizationConfig
from dqc.integrations.vllm.omni_weights import as_the_server_takes_them

logger = logging.getLogger(__name__)

_READER = "_get_weights_iterator"


def extend_loader() -> None:
    loader = DiffusersPipelineLoader
    if DqcQuantizationConfig.is_loader_extended:
        return
    if not hasattr(loader, _READER) or "source" not in inspect.signature(getattr(loader, _READER)).parameters:
        logger.warning("dqc does not know this vLLM-Omni's loader, so it cannot serve dqc's checkpoints.")
        return
    setattr(loader, _READER, _reading(getattr(loader, _READER)))
    loader.load_model = _loading(loader.load_model)
    DqcQuantizationConfig.is_loader_extended = True


def _reading(original: Callable[..., Iterator[tuple[str, Tensor]]]) -> Callable[..., Iterator[tuple[str, Tensor]]]:
    @functools.wraps(original)
    def read(self: Any, source: Any, model: nn.Module | None = None) -> Iterator[tuple[str, Tensor]]:
        return as_the_server_takes_them(original(self, source, model), source, model)

    return read


def _loading(original: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    @functools.wraps(original)
    def load_model(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        pretrained.register()  # Omni leaves most text encoders to `from_pretrained`.
        resolve = getattr(self.quant_config, "resolve", None)  # A config for each component has it.
        if not isinstance(config := resolve("transformer") if resolve else self.quant_config, DqcQuantizationConfig):
            return original(self, *args, **kwargs)
        _refuse_what_cannot_work(self.od_config)
        if config.has_attention:
            omni_attention.select_backend(self.od_config)
        pipeline = original(self, *args, **kwargs)
        if config.has_attention:
            omni_attention.set_modes(pipeline, config.attention_of)
        return pipeline

    return load_model


def _refuse_what_cannot_work(options: Any) -> None:
    if options.parallel_config.use_hsdp:
        raise DqcError(
            "--use-hsdp replicates integer parameters, so it would shard none of dqc's weights. "
            "Use --tensor-parallel-size instead."
        )
    if options.lora_path and str(getattr(options.lora_backend, "value", options.lora_backend)) == "distill":
        raise DqcError(
            "--lora-backend distill adds the LoRA to the weights, which dqc has quantized by then. Merge it first, "
            "with `dqc quantize --lora FILE`, and serve that checkpoint; or use --lora-backend peft."
        )
