"""What dqc adds to vLLM-Omni: the loading of its checkpoints, and quantized attention.

Omni asks a quantization method only about the layers that its own models offer, and reads every other tensor as a
plain weight. It has no public hook for those, so two of its loader's methods are wrapped. Loads that involve nothing
of dqc's pass through unchanged. Both can go when Omni lets a plugin adapt a checkpoint's tensors.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum, register_diffusion_backend
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl
from vllm_omni.diffusion.attention.selector import get_attn_backend_for_role
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.data import AttentionSpec
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.model_metadata import get_diffusion_model_metadata

from dqc.backends.attention import HOSTS, TORCH, HostKernel, quantized_attention
from dqc.backends.attention.problem import SIXTEEN_BITS, Operands
from dqc.checkpoint.layout import disk_fields
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions
from dqc.checkpoint.manifest import verifying
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.errors import DqcError
from dqc.integrations import pretrained
from dqc.integrations.servers import guard_fold, unfolded_weights
from dqc.integrations.vllm.config import DqcQuantizationConfig
from dqc.integrations.vllm.linear import SMOOTHING_ALIAS, DqcLinearMethod
from dqc.io.text import read_json_object
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.base import freeze
from dqc.layers.folded import folded_tensor_names
from dqc.loading.load_plan import skeleton
from dqc.models.components import ALONE, is_denoiser
from dqc.rewrites.fold.installing import fold_of

logger = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, Tensor]]
# The attribute of a loader that lists what it has read.
TENSOR_NAMES = "_dqc_tensor_names"

# A plugin cannot add an attention backend to Omni's registry, but can replace one. Every platform accepts this one,
# and for it models put all their masking into the mask.
NAME = DiffusionAttentionBackendEnum.TORCH_SDPA


def extend_loader() -> None:
    loader = DiffusersPipelineLoader
    if DqcQuantizationConfig.is_loader_extended:
        return
    plain_read, plain_load = getattr(loader, "_get_weights_iterator", None), loader.load_model
    if plain_read is None or "source" not in inspect.signature(plain_read).parameters:
        logger.warning("dqc does not know this vLLM-Omni's loader, so it will refuse to quantize with it.")
        return

    @functools.wraps(plain_read)
    def read(self: Any, source: Any, model: nn.Module | None = None) -> NamedTensors:
        names = vars(self).setdefault(TENSOR_NAMES, [])
        for name, tensor in as_the_server_takes_them(plain_read(self, source, model), source, model):
            names.append(name.removeprefix(source.prefix))
            yield name, tensor

    @functools.wraps(plain_load)
    def load_model(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        pretrained.register()  # Omni leaves most text encoders to `from_pretrained`.
        resolve = getattr(self.quant_config, "resolve", None)  # A config for each component has it.
        if not isinstance(config := resolve("transformer") if resolve else self.quant_config, DqcQuantizationConfig):
            return plain_load(self, *args, **kwargs)
        _refuse_what_cannot_work(self.od_config)
        if config.has_attention:
            select_backend(self.od_config)
        pipeline = plain_load(self, *args, **kwargs)
        if config.has_attention:
            set_modes(pipeline, config.attention_of)
        if names := vars(self).pop(TENSOR_NAMES, None):
            config.check_patterns(names)
        return pipeline

    loader._get_weights_iterator, loader.load_model = read, load_model
    DqcQuantizationConfig.is_loader_extended = True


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


def as_the_server_takes_them(tensors: NamedTensors, source: Any, pipeline: nn.Module | None) -> NamedTensors:
    """Layers that the server did not let dqc build are dequantized. `source` is one of Omni's `ComponentSource`s."""
    if pipeline is None or (stored := _dqc_model(source)) is None:
        yield from tensors
        return
    modules = (module for name, module in pipeline.named_modules() if f"{name}.".startswith(source.prefix))
    methods = (getattr(module, "quant_method", None) for module in modules)
    taken = {name for method in methods if isinstance(method, DqcLinearMethod) for name in method.checkpoint_names}
    model = skeleton(stored, stored.dtype)
    layers = quant_layers(model)
    others = {name: layer for name, layer in layers.items() if name not in taken}
    held_back = {source.prefix + key for name, own in others.items() for key in disk_fields(name, own.spec, own.fields)}
    held_back |= {source.prefix + name for name in folded_tensor_names(model)}
    with verifying(stored.files):
        for name, tensor in tensors:
            if name not in held_back:
                owner, _, field = name.rpartition(".")
                yield f"{owner}.{SMOOTHING_ALIAS}" if field == "mul_scale" else name, tensor
        for name, layer in others.items():
            yield source.prefix + layer.weight_name(name), _dequantized(name, layer, stored)
        if fold := fold_of(model):
            guard_fold(pipeline.get_submodule(source.prefix.removesuffix(".")), fold, stored.tensors, "vLLM-Omni")
            for name, weight in unfolded_weights(fold, stored.tensors, stored.dtype).items():
                yield source.prefix + name, weight.whole()
    if others:
        logger.warning(
            "vLLM-Omni keeps %d of the %d quantized layers of the %s unquantized, such as %s. They were dequantized, "
            "so they save no memory here.",
            *(len(others), len(layers), source.subfolder or "model", min(others)),
        )


def _dqc_model(source: Any) -> StoredModel | None:
    place = {"subfolder": source.subfolder or "", "revision": source.revision}
    path = cached_file(source.model_or_path, MODEL_CONFIG, **place, _raise_exceptions_for_missing_entries=False)
    if not (path and is_quantized_by_dqc(read_json_object(Path(path)))):
        return None
    return Source.open(source.model_or_path, HubOptions(**place)).models[ALONE]


def _dequantized(name: str, layer: QuantLayer, stored: StoredModel) -> Tensor:
    """`layer` is on `meta`, and holds its tensors only for this."""
    blanks = layer.fields
    for field, blank in blanks.items():
        layer.register_parameter(field, freeze(torch.empty_like(blank, device="cpu")))
    for key, target in disk_fields(name, layer.spec, layer.fields).items():
        target.copy_(stored.tensors[key].read(0, target.numel()).view(target.dtype).view(target.shape))
    weight = layer.dequantize()
    for field, blank in blanks.items():
        layer.register_parameter(field, freeze(blank))
    return weight


class DqcAttentionImpl(SDPAImpl):
    """Omni's own choice, such as FlashAttention 3, still runs each layer that has no mode, and races in the others."""

    mode = "none"

    def __init__(self, head_size: int, prefix: str = "", role: str = "self", **settings: Any) -> None:
        super().__init__(head_size=head_size, **settings)
        backend = _default_backend(role, head_size)
        settings |= {"backend_explicit": False}
        self.default = backend.get_impl_cls()(head_size=head_size, prefix=prefix, role=role, **settings)
        self.default_takes_masks = backend.supports_attention_mask()
        # Layers that are built alike share a race.
        self.host = repr((backend.get_name(), head_size, role, settings))
        HOSTS[self.host] = HostKernel(f"vLLM-Omni's {backend.get_name()} (exact)", self._attend_by_default)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """Each is [batch, tokens, heads, width]."""
        mask = attn_metadata and attn_metadata.attn_mask
        is_of_keys = mask is not None and mask.shape == (len(key), key.shape[1])
        suits_default = query.dtype in SIXTEEN_BITS and (mask is None or (is_of_keys and self.default_takes_masks))
        if self.mode == "none":
            exact = self.default.forward if suits_default else self.forward_cuda
            return exact(query, key, value, attn_metadata)
        if mask is not None:
            mask = mask.bool()[:, None, None] if is_of_keys else mask.view((1, 1, *mask.shape)[-4:])
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        host = self.host if suits_default else TORCH
        return quantized_attention(query, key, value, mask, self.causal, self.softmax_scale, self.mode, host)

    def _attend_by_default(self, operands: Operands) -> Tensor:
        metadata = None if operands.mask is None else AttentionMetadata(attn_mask=operands.mask[:, 0, 0])
        return self.default.forward(*(tensor.transpose(1, 2) for tensor in operands[:3]), metadata)


class DqcAttentionBackend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[DqcAttentionImpl]:
        return DqcAttentionImpl


def _default_backend(role: str, head_size: int) -> Any:
    model = get_diffusion_model_metadata(getattr(get_current_diffusion_config_or_none(), "model_class_name", None))
    backend, _ = get_attn_backend_for_role(role, head_size, allow_trtllm_default=model.attention_mask_free)
    return SDPABackend if backend is DqcAttentionBackend else backend


def select_backend(options: Any) -> None:
    """Before the model is built. Roles for which the user named a backend keep it."""
    if options.parallel_config.ring_degree > 1:
        raise DqcError(
            "Ring parallelism runs its own attention kernels, so dqc's `attention` would do nothing. "
            "Use --ulysses-degree instead, or remove `attention`."
        )
    register_diffusion_backend(NAME, f"{__name__}.{DqcAttentionBackend.__name__}")
    config = options.diffusion_attention_config
    config.default = config.default or AttentionSpec(backend=NAME.name)


def set_modes(pipeline: nn.Module, mode_of: Callable[[str], str]) -> None:
    """`mode_of` takes the name of a denoiser's attention layer, of which Omni's own `Attention` is a child."""
    is_used = False
    for component, model in pipeline.named_children():
        for name, layer in model.named_modules() if is_denoiser(component, model) else ():
            if isinstance(backend := getattr(layer, "attention", None), DqcAttentionImpl):
                backend.mode = mode_of(name.rpartition(".")[0])
                is_used |= backend.mode != "none"
    if not is_used:
        raise DqcError(
            "dqc's `attention` reaches no layer, because another attention backend was chosen, or `ignore` covers "
            "them all. Leave --diffusion-attention-backend out, or remove `attention`."
        )
