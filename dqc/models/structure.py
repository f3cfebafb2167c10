"""What a model's structure and its own hints say about its parts."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator

from torch import nn

from dqc.models.experts import GroupedLinear

# The usual names of layers that turn the timestep into shifts, scales and gates. `roles.py` finds the others.
MODULATION = re.compile(r"(norm[^.]*\.linear(_\d)?|(_mod|modulation[^.]*)(\.\d+|\.linear)?|time_emb_proj)$")
# Where only a layer's name is known.
NUMBERED_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")
EMBEDDER_OR_HEAD = re.compile(r"embed|norm_out|proj_out|proj_in|final_layer|lm_head|(img|txt)_in|caption_projection")
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, GroupedLinear)
LISTS = (nn.ModuleList, nn.Sequential)

ATTENTION = re.compile(r"Attention|Attn")
# Parts of an attention layer that have the word in their names too.
ATTENTION_PARTS = re.compile(r"Processor|Norm|Output|Pool")
# Linear attention, such as Sana's, has no Q·K to quantize.
LINEAR_ATTENTION = re.compile(r"Linear(Attention|Attn)")
ATTENTION_CALLS = {"scaled_dot_product_attention", "dispatch_attention_fn"}


def is_modulation(layer_name: str) -> bool:
    return MODULATION.search(layer_name) is not None


def looks_like_embedder_or_head(layer_name: str) -> bool:
    return not NUMBERED_BLOCK.search(layer_name) and EMBEDDER_OR_HEAD.search(layer_name) is not None


def is_fp32_island(model: nn.Module, name: str) -> bool:
    hints = [*_hints(model, "_keep_in_fp32_modules"), *_hints(model, "_keep_in_fp32_modules_strict")]
    return any(f".{hint}." in f".{name}." for hint in hints)


def is_hinted_sensitive(model: nn.Module, layer_name: str) -> bool:
    return any(re.search(pattern, layer_name) for pattern in _hints(model, "_skip_layerwise_casting_patterns"))


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost blocks by name: those that the model declares, or else those that its lists hold."""
    declared = dict(_declared(model, "", _hints(model, "_repeated_blocks")))
    if not declared:
        return dict(_discovered(model, ""))
    return declared | _overlooked(model, declared)


def _overlooked(model: nn.Module, declared: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The main blocks, where a setting gives them a class that the hint does not name, as HunyuanVideo I2V's does."""
    declared_size = _size(declared.values())
    if 2 * declared_size >= _size([model]):
        return {}
    known = {module for block in declared.values() for module in block.modules()}
    others = {
        name: block
        for name, block in _discovered(model, "")
        if known.isdisjoint(block.modules()) and any(map(_is_attention, block.modules()))
    }
    return others if _size(others.values()) > declared_size else {}


def _size(modules: Iterable[nn.Module]) -> int:
    """In layers, which quantizing does not change."""
    return sum(isinstance(inner, WEIGHTED) for module in modules for inner in module.modules())


def _hints(model: nn.Module, attribute: str) -> list[str]:
    hints: Iterable[str] = getattr(model, attribute, None) or ()
    return [hints] if isinstance(hints, str) else list(hints)


def _declared(module: nn.Module, prefix: str, class_names: list[str]) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if type(child).__name__ in class_names:
            yield prefix + name, child
        else:
            yield from _declared(child, f"{prefix}{name}.", class_names)


def _discovered(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    in_stack = _is_stack(module)
    for name, child in module.named_children():
        if in_stack and not _only_holds_stacks(child):
            yield prefix + name, child
        elif not isinstance(child, WEIGHTED):
            yield from _discovered(child, f"{prefix}{name}.")


def _is_stack(module: nn.Module) -> bool:
    """A list of composite modules, unlike the [Linear, Dropout, Linear] of an MLP."""
    members = list(module.children())
    return isinstance(module, LISTS) and bool(members) and all(_is_composite(member) for member in members)


def _is_composite(module: nn.Module) -> bool:
    return not isinstance(module, WEIGHTED) and _has_weights(module)


def _has_weights(module: nn.Module) -> bool:
    return any(isinstance(inner, WEIGHTED) for inner in module.modules())


def _only_holds_stacks(module: nn.Module) -> bool:
    """A UNet's down block is such a container; the resnets and attentions in it are what repeats."""
    parts = [child for child in module.children() if _has_weights(child)]
    return isinstance(module, nn.ModuleList) or all(isinstance(p, nn.ModuleList) and _is_stack(p) for p in parts)


def attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost attention modules of the repeated blocks, or of the whole model if no blocks repeat."""
    found = {
        name: module
        for prefix, block in (repeated_blocks(model) or {"": model}).items()
        for name, module in block.named_modules(prefix=prefix)
        if _is_attention(module)
    }
    outer = {name[: dot.start()] for name in found for dot in re.finditer(r"^(?=.)|\.", name)}
    return {name: module for name, module in found.items() if name not in outer}


def _is_attention(module: nn.Module) -> bool:
    name, code = type(module).__name__, getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if LINEAR_ATTENTION.search(name + type(getattr(module, "processor", None)).__name__):
        return False
    is_named_so = ATTENTION.search(name) and not ATTENTION_PARTS.search(name)
    return bool(is_named_so) or bool(code and ATTENTION_CALLS.intersection(code.co_names))
