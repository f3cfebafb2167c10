"""What differs between diffusers' models and transformers'. Classes come from those two libraries alone."""

from __future__ import annotations

import copy
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError, first_line
from dqc.models import structure
from dqc.models.tables import DeferredTables
from dqc.models.time_table import ROWS_KEY, install_time_table

CONFIG_KEY = "quantization_config"
# Several times the largest real models. A config's layer count alone could otherwise fill the memory.
MAX_MODULES = 50_000
# A table may be this large, or this many times the model's files, since it is computed in FP64 and stored narrower.
TABLE_BYTES, TABLE_RATIO = 64 << 20, 4
# PixArt's empty caption, which only training uses, and buffers that older releases saved.
_UNUSED_TENSORS = (r"caption_projection\.y_embedding$", r"\.position_ids$", r"\.inv_freq$")
RENAMED_CLASSES = {"CLIPFeatureExtractor": "CLIPImageProcessor"}


def find_class(library: object, name: object) -> Any:
    """A config may name any module, or a file of its own; importing those would run a stranger's code."""
    import diffusers

    package, homes = str(library).partition(".")[0], list[Any]()
    if package in ("diffusers", "transformers"):
        homes = [import_module(package)]
    elif package.isidentifier() and hasattr(diffusers.pipelines, package):
        homes = [diffusers, getattr(diffusers.pipelines, package)]  # Many have moved out of their pipeline's module.
    current = RENAMED_CLASSES.get(str(name), str(name))
    found = next(filter(None, (getattr(home, current, None) for home in homes)), None)
    if not isinstance(found, type):
        raise DqcError(
            f"The model needs the class {name} from {library}, which is not in the installed diffusers or "
            "transformers. dqc runs no code from a model: upgrade those two, or load it yourself and call dqc.quantize."
        )
    return found


def library_of(model_class: type) -> str:
    return "transformers" if any(base.__name__ == "PreTrainedModel" for base in model_class.__mro__) else "diffusers"


def build_on_meta(
    model_class: Any,
    config: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    stored: Mapping[str, Any] | None = None,
) -> nn.Module:
    """The model as `from_pretrained` would give it, but with parameters that have no storage.

    With `stored`, the tensors of its files, a config that asks for other or far larger tables is refused.
    """
    try:
        if stored is None:
            model = _construct(model_class, config, dtype)
        else:
            model = _construct_within_bounds(model_class, config, dtype, stored)
    except Exception as error:  # A model's constructor may raise anything at a bad config.
        raise DqcError(
            f"{model_class.__name__} cannot be built from its config.json ({first_line(error)}). Restore that file, "
            "or upgrade diffusers and transformers."
        ) from error
    if library_of(model_class) == "transformers":
        model.tie_weights()  # Moving to `meta` undid the ties.
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            # transformers keeps the dtype that a constructor insists on.
            usual = tensor.dtype if library_of(model_class) == "transformers" else dtype
            tensor.data = tensor.data.to(torch.float32 if _stays_fp32(model, name, dtype) else usual)
    return model.eval()


def unexplained(model: Any, spare: Iterable[str]) -> list[str]:
    """Of the tensors that the model has no place for, those whose loss could change what it computes."""
    obsolete = (*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *_UNUSED_TENSORS)
    computed = {name for name, _ in model.named_buffers()}
    names = [name for name in spare if name not in computed and not any(re.search(rule, name) for rule in obsolete)]
    if names and library_of(type(model)) == "transformers":  # A text encoder is often half of a model, as T5's is.
        layers = tuple(name.removesuffix("weight") for name in model.state_dict() if name.endswith(".weight"))
        stacks = {name: len(module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
        names = [name for name in names if name.startswith(layers) or _is_past_a_stack(name, stacks)]
    return sorted(names)


def _is_past_a_stack(name: str, lengths: Mapping[str, int]) -> bool:
    places = ((name[: match.start()], int(match[1])) for match in re.finditer(r"\.(\d+)(?=\.)", name))
    return any(stack in lengths and index >= lengths[stack] for stack, index in places)


def _construct(model_class: Any, config: dict[str, Any], dtype: torch.dtype) -> Any:
    from accelerate import init_empty_weights

    config = {key: copy.deepcopy(value) for key, value in config.items() if key != CONFIG_KEY}
    with init_empty_weights(), default_dtype(dtype), _bounded_module_count():
        if library_of(model_class) == "diffusers":
            model = model_class.from_config(config)
            if ROWS_KEY in config:
                install_time_table(model, config[ROWS_KEY])
            return model
        config_class = model_class.config_class
        decoded = config_class._decode_special_floats(config)  # Such as {"__float__": "Infinity"}.
        return model_class._from_config(config_class.from_dict(decoded), dtype=dtype)


def _construct_within_bounds(
    model_class: Any, config: dict[str, Any], dtype: torch.dtype, stored: Mapping[str, Any]
) -> Any:
    tables, buffers = DeferredTables(), {}
    try:
        with tables:
            model = _construct(model_class, config, dtype)
        if not tables.largest:
            return model
        buffers = dict(model.named_buffers())
    except (RuntimeError, TypeError):  # It needed the values of a deferred table.
        if not tables.largest:
            raise
    for name in sorted(buffers.keys() & stored.keys()):
        if buffers[name].numel() != stored[name].numel:
            raise ValueError(
                f"it makes {name} {list(buffers[name].shape)}, and the file's is {list(stored[name].shape)}"
            )
    size = max(tables.largest, sum(buffer.nbytes for buffer in buffers.values()))
    if size > max(TABLE_BYTES, TABLE_RATIO * sum(tensor.nbytes for tensor in stored.values())):
        raise ValueError(f"it asks for tables of {size:,} bytes, far more than its weights")
    return _construct(model_class, config, dtype)


def _stays_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    if library_of(type(model)) == "transformers" and dtype != torch.float16:
        return any(hint in name for hint in model._keep_in_fp32_modules_strict or ())  # The rest guard FP16's range.
    return structure.is_fp32_island(model, name)


@contextmanager
def _bounded_module_count() -> Iterator[None]:
    builder, count = threading.get_ident(), itertools.count(1)

    def check(parent: nn.Module, name: str, child: nn.Module) -> None:
        if threading.get_ident() == builder and next(count) > MAX_MODULES:  # The hook sees every thread's modules.
            raise ValueError(f"it describes more than {MAX_MODULES:,} modules, which is dqc's limit")

    with nn.modules.module.register_module_module_registration_hook(check):
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """`from_pretrained` builds under it, which decides the dtype of buffers that no file holds."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
