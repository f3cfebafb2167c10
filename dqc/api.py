"""The verbs that `import dqc` offers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.location import HubOptions, Replacements
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.model_files import SHARD_BYTES
from dqc.checkpoint.save import save_checkpoint
from dqc.checkpoint.single_file import open_source
from dqc.compile.compiler import CompileStats
from dqc.compile.regional import compile_regions
from dqc.errors import DqcError
from dqc.generation.offload import Offload, run_with_offload
from dqc.io.text import StrPath
from dqc.kernels.fusion.rewrite import fuse_quantizers
from dqc.layers import quant_layers
from dqc.loading.dtypes import DtypesLike, parse_dtypes
from dqc.loading.in_place import quantize_in_place
from dqc.loading.load_plan import LoadPlan
from dqc.models import structure
from dqc.models.autoencoders import decoder_blocks
from dqc.models.components import is_autoencoder, is_denoiser, models_of
from dqc.plan import Plan
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe, RecipeLike
from dqc.rewrites.fused_convolutions import is_fused
from dqc.serving.start import load_from_anywhere
from dqc.serving.wire import Peer


def load(
    model: StrPath,
    recipe: RecipeLike | None = None,
    *,
    device: torch.device | str = "cpu",
    dtype: DtypesLike | None = None,
    backend: str | None = None,
    lora: Loras | None = None,
    components: Replacements | None = None,
    cache: StrPath | None = None,
    peer: Peer | None = None,
    config: StrPath | None = None,
    workflow: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    cache_dir: StrPath | None = None,
    offload: str = "none",
) -> Any:
    """Load a pipeline or a single model, as the folder or hub id holds, quantizing each weight as it is read.

    A dqc checkpoint needs no recipe. `dtype` defaults to what a checkpoint was written for, or else to the one that the
    denoiser is stored in. It may be one for each component: {"vae": "float32", "default": "bfloat16"}.
    `backend` pins the kernels.
    `lora` is merged before quantizing: "FILE[:SCALE][@COMPONENT]", a list of those, or {file: scale}.
    `components` puts files or folders, here or on the hub, in the place of a pipeline's models: {"vae": FILE}.
    `cache` is a folder or an fsspec URL that keeps the quantized weights for the next load. `peer` is a running rank
    that calls `send_weights`. If either fails, there is a warning, and the source is read.
    `config` names the diffusers model that a single-file checkpoint is a version of.
    `workflow` picks one of a modular pipeline's, and loads only what that needs.
    `offload` is "model", "block" or "auto" for a model that is too large for `device`; see docs/fit.md.
    The remaining arguments mean what they do in `from_pretrained`.
    """
    recipe = None if recipe is None else Recipe.of(recipe)
    device, pin = parse_device(device), parse_pin(backend)
    dtype = None if dtype is None else parse_dtypes(dtype)
    options = HubOptions(revision, variant, subfolder, token, local_files_only, cache_dir, config, workflow, components)
    load_plan = LoadPlan.of(open_source(model, options, headers_only=bool(cache or peer)), recipe, dtype, lora)
    if dtype is None:
        load_plan.warn_if_fp32(device)
    start = partial(load_from_anywhere, load_plan, device, pin, peer, cache)
    return (
        start() if offload == Offload.NONE else run_with_offload(Offload.parse(offload), device, load_plan.plan, start)
    )


def quantize(
    pipe_or_module: Any,
    recipe: RecipeLike,
    *,
    backend: str | None = None,
    inputs: Sequence[Mapping[str, Any]] | None = None,
) -> Plan:
    """Quantize in place, and return the plan. After an error the model is as it was.

    A pipeline makes its own samples to calibrate on. A lone model needs `inputs`: the keywords of two or more calls.
    """
    return quantize_in_place(pipe_or_module, Recipe.of(recipe), parse_pin(backend), inputs)


def plan_of(pipe_or_module: Any) -> Plan:
    """What each layer of a live model holds, and which kernel runs it."""
    return describe(models_of(pipe_or_module), {})


def compile_blocks(
    pipe_or_module: Any,
    *,
    fallback: bool = False,
    cuda_graphs: bool = False,
    cache: StrPath | None = None,
    **options: Any,
) -> CompileStats:
    """Compile the denoisers' repeated blocks in place, with dynamic shapes. `options` go to `torch.compile`.

    So too those of an autoencoder's decoder, if it is quantized or its convolutions are fused.
    With `fallback`, a kind of block that fails to compile runs eagerly, with a warning. `cache` is a folder for
    compiled artefacts. They are code, so name only a folder that you trust.
    """
    models = models_of(pipe_or_module).items()
    blocks = {id(block): block for name, model in models for block in _blocks_to_compile(name, model)}
    if not blocks:
        raise DqcError(
            "Found no repeated blocks to compile. List their class names in the model's `_repeated_blocks`, "
            "or call torch.compile on the whole model."
        )
    folder = Path(cache).expanduser() if cache else None
    return compile_regions(blocks.values(), fallback, cuda_graphs, folder, (fuse_quantizers,), **options)


def _blocks_to_compile(component: str, model: torch.nn.Module) -> list[torch.nn.Module]:
    if is_autoencoder(component, model) and (quant_layers(model) or is_fused(model)):
        return decoder_blocks(model)
    return list(structure.repeated_blocks(model).values()) if is_denoiser(component, model) else []


def save(pipe_or_module: Any, folder: StrPath, *, force: bool = False, max_shard_bytes: int = SHARD_BYTES) -> None:
    """Write a checkpoint that `dqc.load` opens. It appears whole or not at all; `force` replaces an earlier one."""
    save_checkpoint(pipe_or_module, Path(folder).expanduser(), force, max_shard_bytes)
