"""Fidelity against bits on the text workload, for dqc's formats and for those of comfy-kitchen and GGUF.

It downloads flan-t5-base. With --plot it draws the manual's figure.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import dqc
from benchmarks.fidelity import TextWorkload, decibels
from dqc.quant_methods import spec_for
from dqc.quant_methods.rotation import rotate

TRELLIS, FLOATS, COMFY, GGUF = "dqc trellis", "dqc floats, weight-only", "ComfyUI W3A8 to W6A8", "GGUF, weight-only"
# Family -> recipes. Emulated formats are at their best weight-only, and are then no slower.
RECIPES: dict[str, list[dict[str, Any]]] = {
    TRELLIS: [{"method": method} for method in ("w3a8", "w4a8", "w5a8", "w6a8")],
    "dqc int8": [{"method": "int8"}],
    FLOATS: [{"method": method, "activations": "none"} for method in ("mxfp4", "nvfp4", "fp8")],
    "dqc trellis with GPTQ": [{"method": "w4a8", "gptq": True}],
}
INT8_INPUTS = spec_for("int8").weights
# A weight -> what it is once dequantized, and the bytes that it is stored in.
Peer = Callable[[Tensor], tuple[Tensor, int]]


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    bits: float
    # Signal-to-noise in dB: the mean and the worst of the weight matrices, and the encoder's output.
    weights: float
    worst: float
    output: float

    def __str__(self) -> str:
        return (
            f"{self.name:24} {self.bits:.3f} bits  weights {self.weights:.2f} dB (worst {self.worst:.2f})  "
            f"output {self.output:.2f} dB"
        )


def weight_of(model: nn.Module, layer: str) -> Tensor:
    """Arithmetic dequantizes a quantized layer's view."""
    return cast(Tensor, model.get_submodule(layer).weight) + 0


def results(text: TextWorkload) -> Iterator[Result]:
    def result(family: str, name: str, model: nn.Module, size: int) -> Result:
        originals = {key: weight_of(text.model, key) for key in text.linears}
        each = [decibels(weight, weight_of(model, key)) for key, weight in originals.items()]
        bits = 8 * size / sum(weight.numel() for weight in originals.values())
        return Result(family, name, bits, fmean(each), min(each), text.score(model))

    for family, name, peer, quantizes_inputs in peers():
        model, size = copy.deepcopy(text.model), 0
        for layer in map(model.get_submodule, text.linears):
            layer.weight.data, own = peer(layer.weight.data)
            size += own
            if quantizes_inputs:
                layer.register_forward_pre_hook(_through_int8)
        yield result(family, name, model, size)
    for family, recipes in RECIPES.items():
        for keys in recipes:
            model, plan = text.quantized(keys)
            label = dqc.Recipe.of(keys).spec.label  # type: ignore[union-attr]
            yield result(family, label, model, sum(row.bytes for row in plan if row.spec))


def peers() -> Iterator[tuple[str, str, Peer, bool]]:
    """Each with its own quantizer and dequantizer. ComfyUI's inputs are rotated INT8, as dqc's are."""
    for bits in (3, 4, 5, 6) if find_spec("comfy_kitchen") else ():
        yield COMFY, f"W{bits}A8", _comfy(bits), True
    for name in ("Q4_0", "Q5_0", "Q8_0") if find_spec("gguf") else ():
        yield GGUF, name, _gguf(name), False


def _comfy(bits: int) -> Peer:
    kitchen = import_module("comfy_kitchen.backends.eager.w4a8_int8")

    def run(weight: Tensor) -> tuple[Tensor, int]:
        codes, scales, channel_scales, correction, codebook = stored = kitchen.quantize_w4a8_int8_weight(
            weight, bits=bits
        )
        values = kitchen.dequantize_w4a8_int8_weight(
            codes, scales, channel_scales, codebook, correction, output_dtype=weight.dtype
        )
        return values, sum(tensor.nbytes for tensor in stored if tensor is not None)

    return run


def _gguf(name: str) -> Peer:
    gguf = import_module("gguf")

    def run(weight: Tensor) -> tuple[Tensor, int]:
        stored = gguf.quantize(weight.numpy(), kind := gguf.GGMLQuantizationType[name])
        return torch.from_numpy(gguf.dequantize(stored, kind)), stored.nbytes

    return run


def _through_int8(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    rows = inputs[0].flatten(0, -2)
    return rotate(INT8_INPUTS.fake_quantize(rows), INT8_INPUTS.rotation).view_as(inputs[0])


def encoding_speeds(text: TextWorkload) -> Iterator[str]:
    """On one block's weights. The first layer warms the kernels up."""
    block = text.model.encoder.block[1]
    weights = sum(layer.weight.numel() for layer in block.modules() if isinstance(layer, nn.Linear))
    for recipe in RECIPES[TRELLIS]:
        dqc.quantize(nn.Sequential(*(nn.Linear(*shape) for shape in ((768, 768), (768, 2048), (2048, 768)))), recipe)
        own, start = copy.deepcopy(block), time.perf_counter()
        dqc.quantize(own, recipe | {"include": "*"})
        rate = weights / (time.perf_counter() - start) / torch.get_num_threads() / 1e6
        yield f"{recipe['method']}: {rate:.1f} million weights a second on each of {torch.get_num_threads()} threads"


def plot(found: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    # Marker, colour, and where the labels go so that those of near neighbours stay apart.
    styles = {
        TRELLIS: ("o-", "C0", (-6, 3)),
        COMFY: ("s--", "C1", (14, 0)),
        GGUF: ("^--", "C2", (3, -14)),
        FLOATS: ("D", "C3", (12, -6)),
        "dqc int8": ("P", "C0", (8, -3)),
    }
    for family in (*RECIPES, COMFY, GGUF):
        own, (style, colour, offset) = (
            [r for r in found if r.family == family],
            styles.get(family, ("*", "C0", (-6, 3))),
        )
        axes.plot([r.bits for r in own], [r.output for r in own], style, color=colour, label=family)
        for r in own:
            text, side = r.name.removesuffix(" weight-only"), "right" if offset[0] < 0 else "left"
            axes.annotate(text, (r.bits, r.output), offset, textcoords="offset points", ha=side, color=colour, size=8)
    axes.set(xlabel="Bits a weight, with scales", ylabel="Signal-to-noise of the output (dB)", xlim=(2.5, 9))
    axes.set_title("The flan-t5-base encoder, with every linear layer quantized", size=10)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("--speed", action="store_true", help="time the encoding instead")
    options, text, found = parser.parse_args(), TextWorkload(), []
    if options.speed:
        print(*encoding_speeds(text), sep="\n")
        return
    for result in results(text):
        found.append(result)
        print(result, flush=True)
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    with torch.no_grad():
        main()
