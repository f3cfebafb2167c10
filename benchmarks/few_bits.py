"""Fidelity against bits on the text workload, for dqc's formats and for the peers that are installed.

It downloads flan-t5-base. With --plot it draws the manual's figure.
"""

from __future__ import annotations

import copy
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
import torch
import typer
from matplotlib.figure import Figure
from torch import nn

import dqc
from benchmarks.fidelity import TextWorkload
from benchmarks.table import Table, run
from dqc.tools.bench.run import Peer, installed_peers, stored_bytes

TRELLIS, FLOATS, INT8 = "dqc trellis", "dqc floats, weight-only", "dqc int8"
COMFY, GGUF, OTHER_INT8 = "ComfyUI W3A8 to W6A8", "GGUF, weight-only", "Other tools' INT8"
# Family -> recipes. Emulated formats are at their best weight-only, and are then no slower.
RECIPES: dict[str, list[dict[str, Any]]] = {
    INT8: [{"method": "int8"}],
    TRELLIS: [{"method": method} for method in ("w3a8", "w4a8", "w5a8", "w6a8")],
    FLOATS: [{"method": method, "activations": "none"} for method in ("mxfp4", "nvfp4", "fp8")],
    "dqc trellis with GPTQ": [{"method": "w4a8", "gptq": True}],
}
# It makes the quantized encoder, and gives the bytes that its linear layers are stored in.
Build = Callable[[], tuple[nn.Module, int]]
# It quantizes a layer in place, and gives its bytes.
QuantizeLayer = Callable[[nn.Module], int]


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    bits: float
    # The signal-to-noise of the encoder's output, in dB.
    output: float


def contenders(text: TextWorkload) -> Iterator[tuple[str, str, Build]]:
    """Each one's family and name. Peers quantize and multiply with their own code."""

    def ours(keys: dict[str, Any]) -> tuple[nn.Module, int]:
        model, plan = text.quantized(keys)
        return model, sum(row.bytes for row in plan if row.spec)

    def by_layer(quantize: QuantizeLayer) -> tuple[nn.Module, int]:
        model = copy.deepcopy(text.model)
        return model, sum(quantize(model.get_submodule(name)) for name in text.linears)

    def whole(peer: Peer, **options: object) -> tuple[nn.Module, int]:
        plan = text.quantized({"method": "int8"})[1]
        model = peer.quantize(copy.deepcopy(text.model), plan, "int8", **options)
        tensors = (tensor for name in text.linears for tensor in model.get_submodule(name).state_dict().values())
        return model, sum(map(stored_bytes, tensors))

    for family, recipes in RECIPES.items():
        for keys in recipes:
            yield family, dqc.Recipe.of(keys).spec.label, partial(ours, keys)  # type: ignore[union-attr]
    for peer in installed_peers():
        if peer.package == "sdnq":
            yield OTHER_INT8, "SDNQ INT8, rotated", partial(whole, peer, use_hadamard=True)
        else:
            yield OTHER_INT8, f"{peer.package} INT8", partial(whole, peer)
    if find_spec("comfy_kitchen"):
        yield OTHER_INT8, "ComfyUI INT8, rotated", partial(by_layer, _comfy_int8)
        for bits in (3, 4, 5, 6):
            yield COMFY, f"ComfyUI W{bits}A8", partial(by_layer, partial(_comfy_few_bits, bits))
    for name in ("Q4_0", "Q5_0", "Q8_0"):
        yield GGUF, f"GGUF {name}", partial(by_layer, partial(_gguf, name))


def _comfy_int8(layer: Any) -> int:
    layout = import_module("comfy_kitchen.tensor.int8").TensorWiseINT8Layout
    linear = import_module("comfy_kitchen.backends.eager.quantization").int8_linear
    codes, parameters = layout.quantize(layer.weight.data, per_channel=True, convrot=True)
    layer.forward = lambda inputs: linear(inputs, codes, parameters.scale, out_dtype=inputs.dtype, convrot=True)
    return codes.nbytes + parameters.scale.nbytes


def _comfy_few_bits(bits: int, layer: Any) -> int:
    kitchen = import_module("comfy_kitchen.backends.eager.w4a8_int8")
    stored = kitchen.quantize_w4a8_int8_weight(layer.weight.data, bits=bits)
    codes, scales, channel_scales, correction, codebook = stored
    layer.forward = lambda inputs: kitchen.w4a8_int8_linear(
        inputs, codes, scales, channel_scales, codebook, correction, out_dtype=inputs.dtype
    )
    return sum(tensor.nbytes for tensor in stored if tensor is not None)


def _gguf(name: str, layer: Any) -> int:
    kind = gguf.GGMLQuantizationType[name]
    stored = gguf.quantize(layer.weight.data.numpy(), kind)
    layer.weight.data = torch.from_numpy(gguf.dequantize(stored, kind))
    return stored.nbytes


def draw(found: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    # Marker, colour, and where the labels go so that those of near neighbours stay apart.
    styles = {
        TRELLIS: ("o-", "C0", (-6, 3)),
        COMFY: ("s--", "C1", (14, 0)),
        GGUF: ("^--", "C2", (3, -14)),
        FLOATS: ("D", "C3", (12, -6)),
        INT8: ("P", "C0", (8, -3)),
    }
    for family in dict.fromkeys(result.family for result in found if result.family != OTHER_INT8):
        results = [result for result in found if result.family == family]
        style, colour, offset = styles.get(family, ("*", "C0", (-6, 3)))
        points = [(result.bits, result.output) for result in results]
        axes.plot(*zip(*points, strict=True), style, color=colour, label=family)
        for result, point in zip(results, points, strict=True):
            text = result.name.removesuffix(" weight-only").removeprefix("ComfyUI ").removeprefix("GGUF ")
            side = "right" if offset[0] < 0 else "left"
            axes.annotate(text, point, offset, textcoords="offset points", ha=side, color=colour, size=8)
    axes.set(xlabel="Bits a weight, with scales", ylabel="Signal-to-noise of the output (dB)", xlim=(2.5, 9))
    axes.set_title("The flan-t5-base encoder, with every linear layer quantized", size=10)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110, metadata={"Software": None})


@torch.no_grad()
def formats(only: list[str] | None = None, plot: Path | None = None) -> Table:
    """Give --only for each format that is wanted, in the order of the rows."""
    text = TextWorkload()
    builds = {name: (family, build) for family, name, build in contenders(text)}
    if unknown := set(only or ()) - builds.keys():
        raise typer.BadParameter(f"{'; '.join(sorted(unknown))} cannot run here. Choose from: {'; '.join(builds)}")
    weights = sum(text.model.get_parameter(f"{name}.weight").numel() for name in text.linears)
    results, rows = [], {}
    for name in only or builds:
        family, build = builds[name]
        model, size = build()
        results.append(result := Result(family, name, 8 * size / weights, text.score(model)))
        label = re.sub(r"^\w+", r"`\g<0>`", name) if family in RECIPES else name
        rows[label] = {"Bits": f"{result.bits:.2f}", "dB": f"{result.output:.1f}"}
    if plot:
        draw(results, plot)
    method = (
        f"Signal-to-noise of the flan-t5-base encoder's output on {len(text.held_out.input_ids)} prompts, with every "
        "linear layer quantized. Bits a weight include scales. GGUF is weight-only."
    )
    return Table(method=method, subject="Format", rows=rows)


@torch.no_grad()
def encoding() -> Table:
    """The trellis search's speed, on one block's weights. The first layers warm the kernels up."""
    block, rows = TextWorkload().model.encoder.block[1], {}
    weights = sum(layer.weight.numel() for layer in block.modules() if isinstance(layer, nn.Linear))
    for recipe in RECIPES[TRELLIS]:
        dqc.quantize(nn.Sequential(*(nn.Linear(*shape) for shape in ((768, 768), (768, 2048), (2048, 768)))), recipe)
        twin, start = copy.deepcopy(block), time.perf_counter()
        dqc.quantize(twin, recipe | {"include": "*"})
        rate = weights / (time.perf_counter() - start) / torch.get_num_threads() / 1e6
        rows[f"`{recipe['method']}`"] = {"Rate": f"{rate:.1f}"}
    return Table(method="Million weights a second, on each thread.", subject="Method", rows=rows)


if __name__ == "__main__":
    run(formats, encoding)
