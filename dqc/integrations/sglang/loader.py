"""SGLang builds and places a denoiser. dqc's plan says what each layer gets, and its reader supplies the tensors."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed import get_local_torch_device
from sglang.multimodal_gen.runtime.loader.component_loaders.component_loader import ComponentCheckpointUnsupportedError
from sglang.multimodal_gen.runtime.loader.component_loaders.transformer_loader import TransformerLoader
from sglang.multimodal_gen.runtime.utils.precision import resolve_precision
from torch import nn

from dqc.backends import parse_pin
from dqc.checkpoint.location import MODEL_CONFIG, MODULAR_INDEX, PIPELINE_INDEX
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import is_quantized_by_dqc
from dqc.errors import DqcError
from dqc.integrations.sglang import steps
from dqc.integrations.sglang.config import DqcQuantizationConfig, names_dqc, recipe_of
from dqc.integrations.sglang.folded import FoldError
from dqc.integrations.sglang.layers import Transplant
from dqc.io.text import read_json_object
from dqc.layers import quant_layers
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import ready_to_stream
from dqc.models.components import ALONE
from dqc.planning import convert
from dqc.planning.recipe import Recipe

logger = logging.getLogger(__name__)

# The roles of a server's processes that hold a denoiser.
DENOISING_ROLES = ("monolithic", "denoiser")


class RefusalError(DqcError, ComponentCheckpointUnsupportedError):
    """After an error of another class, SGLang would hide the message, or try diffusers' loader in place of its own."""


def load_component(
    original: Callable[..., Any], loader: Any, folder: str, server_args: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    """SGLang's other loaders would read dqc's codes as weights."""
    if not isinstance(loader, TransformerLoader):
        if names_dqc(server_args.component_quantizations.get(name)):
            raise RefusalError(f"In SGLang, dqc quantizes only denoisers. Remove --component-quantizations.{name}.")
        if _is_checkpoint(Path(folder)):
            raise RefusalError(
                f"dqc has quantized this checkpoint's {name}, and in SGLang it runs only denoisers. Quantize without "
                f"`components`, or name the original with --component-paths.{name}."
            )
    return original(loader, folder, server_args, name, *args, **kwargs)


def load_denoiser(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    loader, server_args = arguments.pop("self"), arguments["server_args"]
    if isinstance(loader, TransformerLoader):
        folder = Path(server_args.model_paths[arguments["component_name"]])
        config = arguments["init_params"]["quant_config"]
        if isinstance(config, DqcQuantizationConfig) or names_dqc(server_args.quantization) or _is_checkpoint(folder):
            try:
                return _load_as_asked(lambda **changes: original(loader, **arguments | changes), folder, arguments)
            except DqcError as error:
                raise RefusalError(str(error)) from error
    return original(*args, **kwargs)


def build_pipeline(original: Callable[[Any], Any], server_args: Any) -> Any:
    """Some of SGLang's pipelines load their denoisers in their own way, and ignore --quantization."""
    pipeline = original(server_args)
    served = [model for model in pipeline.modules.values() if steps.is_served(model)]
    is_asked = any(map(names_dqc, (server_args.quantization, *server_args.component_quantizations.values())))
    if is_asked and not served and server_args.disagg_role in DENOISING_ROLES:
        raise DqcError(
            f"SGLang's {type(pipeline).__name__} loads its denoiser without asking dqc. Leave --quantization out, or "
            "serve this model with diffusers."
        )
    steps.require_known_loop(pipeline, served)
    return pipeline


def _load_as_asked(load_in_sglang: Callable[..., nn.Module], folder: Path, arguments: dict[str, Any]) -> nn.Module:
    recipe = recipe_of(arguments["server_args"], _is_checkpoint(folder))
    try:
        return _load(load_in_sglang, folder, recipe, arguments)
    except FoldError:
        if recipe is None or _is_checkpoint(folder):
            raise
    logger.warning("SGLang's model has no place for folded modulation, so that is quantized, and takes more memory.")
    return _load(load_in_sglang, folder, recipe.with_keys(fold_modulation=False), arguments)


def _load(
    load_in_sglang: Callable[..., nn.Module], folder: Path, recipe: Recipe | None, arguments: dict[str, Any]
) -> nn.Module:
    server_args, model_class = arguments["server_args"], arguments["model_cls"]
    config, device, pin = arguments["init_params"]["quant_config"], get_local_torch_device(), parse_pin(None)
    if not isinstance(config, DqcQuantizationConfig):
        raise DqcError(f"SGLang's {model_class.__name__} takes no quantized layers. Serve this model with diffusers.")
    dtype = resolve_precision(server_args, "dit", precision_attr="dit_precision")
    load_plan, component = _plan(folder, recipe, dtype)
    load_plan = ready_to_stream(load_plan, device)
    stream = load_plan.stream(component)
    steps.refuse_what_cannot_run(stream.model, recipe, server_args)
    transplant = Transplant(stream, arguments["weight_load_plan"].checkpoint_load_device, device)

    def build(**init_params: Any) -> nn.Module:
        model = model_class(**init_params)
        transplant.install(model, config)
        return model

    with load_plan.verifying([component]):
        # Ranks hold different shares, so none may copy its tensors from another.
        model = load_in_sglang(
            model_cls=build, dtype=dtype, weights_iterator=transplant.tensors(), replicated_group=None
        )
    convert.choose_backends(nn.ModuleList(quant_layers(model).values()), pin, device)
    steps.apply(model, stream.model)
    return model


def _plan(folder: Path, recipe: Recipe | None, dtype: torch.dtype) -> tuple[LoadPlan, str]:
    """The plan, and this model's name in it. A recipe's patterns may name any model of the pipeline."""
    if recipe and any((folder.parent / index).is_file() for index in (PIPELINE_INDEX, MODULAR_INDEX)):
        source = Source.open(folder.parent)
        if folder.name in source.models:
            return LoadPlan.of(source, recipe, dtype), folder.name
    return LoadPlan.of(Source.open(folder), recipe, dtype), ALONE


def _is_checkpoint(folder: Path) -> bool:
    return (folder / MODEL_CONFIG).is_file() and is_quantized_by_dqc(read_json_object(folder / MODEL_CONFIG))
