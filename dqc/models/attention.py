"""Find a model's attention layers."""

from __future__ import annotations

import inspect
import re

from torch import nn

from dqc.models import structure

NAMED_SO = re.compile(r"Attention|Attn")
# Parts of an attention layer that have the word in their names too.
PARTS = re.compile(r"Processor|Norm|Output|Pool")
# Linear attention, such as Sana's, has no Q·K to quantize.
LINEAR = re.compile(r"Linear(Attention|Attn)")
CALLS = {"scaled_dot_product_attention", "dispatch_attention_fn"}


def attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost attention modules of the repeated blocks, or of the whole model if no blocks repeat."""
    found = {
        name: module
        for prefix, block in (structure.repeated_blocks(model) or {"": model}).items()
        for name, module in block.named_modules(prefix=prefix)
        if _is_attention(module)
    }
    outer = {name[: dot.start()] for name in found for dot in re.finditer(r"^(?=.)|\.", name)}
    return {name: module for name, module in found.items() if name not in outer}


def _is_attention(module: nn.Module) -> bool:
    name, code = type(module).__name__, getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if LINEAR.search(name + type(getattr(module, "processor", None)).__name__):
        return False
    return bool(NAMED_SO.search(name) and not PARTS.search(name)) or bool(code and CALLS.intersection(code.co_names))
