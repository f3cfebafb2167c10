"""Fidelity on trained models, beside torchao and SDNQ (if installed) with the same layers quantized.

Every score is on samples that neither calibration nor tuning saw. It downloads flan-t5-base and ddpm-cifar10-32.
"""

from __future__ import annotations

import copy
import math
import random
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import dqc
from benchmarks.table import Table, run
from dqc.backends.hardware import best_device
from dqc.calibration.run import PROMPTS as CALIBRATION_PROMPTS
from dqc.generation.generator import Generator
from dqc.generation.media import Media
from dqc.generation.prompts import builtin_prompts, read_prompts
from dqc.generation.sampling import Sampling
from dqc.tools.bench.run import sdnq
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_STEPS
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates
from dqc.tools.metrics.scoring import Scorer
from training.scenes import COLORS, GROUNDS, POSITIONS, SHAPES, TEXTURES

T5, DDPM = "google/flan-t5-base", "google/ddpm-cifar10-32"
CALIBRATED = {"rotation": True, "smoothing": True, "low_rank": 32, "gptq": True}
TEXT_RECIPES: list[dict[str, Any]] = [
    {"method": "int8"},
    {"method": "int8", "rotation": False},
    {"method": "int8", "rotation": False, "smoothing": True},
    {"method": "fp8"},
    {"method": "fp8", "static_activations": True},
    {"method": "mxfp8"},
    {"method": "mxfp4", "scale_rounding": "up"},
    {"method": "mxfp4"},
    {"method": "mxfp4", "dual_scale": True},
    *({"method": "mxfp4", key: value} for key, value in CALIBRATED.items()),
    {"method": "mxfp4", **CALIBRATED},
    {"method": "mxfp4", **CALIBRATED, "smoothing": False},
    {"method": "nvfp4"},
    {"method": "nvfp4", **CALIBRATED},
]
CPU = torch.device("cpu")


def decibels(expected: Tensor, actual: Tensor) -> float:
    return 10 * math.log10(expected.double().square().sum() / (actual - expected).double().square().sum())


def calibration_texts(count: int) -> list[str]:
    """Halves of the calibration prompts, joined at random."""
    words, draw = [prompt.split() for prompt in read_prompts(CALIBRATION_PROMPTS)], random.Random(0)

    def half() -> list[str]:
        return draw.choice(words)[draw.randint(0, 5) :][: draw.randint(4, 12)]

    return [" ".join(half() + half()).capitalize() for _ in range(count)]


class TextWorkload:
    """Signal-to-noise of an encoder's last hidden state, with every linear layer quantized."""

    def __init__(self) -> None:
        self.model, self.tokenizer = (
            transformers.T5EncoderModel.from_pretrained(T5),
            transformers.AutoTokenizer.from_pretrained(T5),
        )
        self.linears = [name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear)]
        # In one batch, because SDNQ leaves the activations of short inputs unquantized.
        self.held_out = self.tokenizer(builtin_prompts(), return_tensors="pt", padding=True)
        self.expected = self._encode(self.model)

    def quantized(self, keys: dict[str, Any]) -> tuple[nn.Module, dqc.Plan]:
        recipe, model = dqc.Recipe.of(keys | {"include": self.linears}), copy.deepcopy(self.model)
        texts = calibration_texts(320) if recipe.spec and recipe.spec.is_calibrated else []
        return model, dqc.quantize(
            model, recipe, inputs=[dict(self.tokenizer(one, return_tensors="pt")) for one in texts] or None
        )

    def score(self, encoder: nn.Module) -> float:
        return decibels(self.expected, self._encode(encoder))

    def _encode(self, encoder: nn.Module) -> Tensor:
        return encoder(**self.held_out)[0][self.held_out["attention_mask"].bool()]


def text() -> Table:
    """What each technique gains."""
    workload, rows = TextWorkload(), {}
    for keys in TEXT_RECIPES:
        (model, plan), spec = workload.quantized(keys), dqc.Recipe.of(keys).spec
        assert spec is not None
        layers = [row for row in plan if row.spec]
        bits = 8 * sum(row.bytes for row in layers) / sum(math.prod(row.shape) for row in layers)
        rows[spec.label] = {"Bits": f"{bits:.2f}", "dB": f"{workload.score(model):.2f}"}
    return Table(method="Signal-to-noise of the flan-t5-base encoder's output.", subject="Recipe", rows=rows)


def weights() -> Table:
    """The float formats, beside each of torchao's rules for scales."""
    model = transformers.T5EncoderModel.from_pretrained(T5)
    matrices = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]
    rows = {}
    for method in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        spec = dqc.Recipe.of(method).spec
        assert spec is not None
        quantizers: dict[str, Callable[[Tensor], Tensor]] = {"dqc": spec.weights.fake_quantize}
        if find_spec("torchao"):
            quantizers |= {f"torchao {rule}": quantizer for rule, quantizer in _torchao(method).items()}
        for name, fake_quantize in quantizers.items():
            score = fmean(decibels(matrix, fake_quantize(matrix)) for matrix in matrices)
            rows[f"{method}, {name}"] = {"dB": f"{score:.3f}"}
    return Table(method="Mean signal-to-noise of the flan-t5-base encoder's weights.", subject="Format", rows=rows)


def _torchao(method: str) -> dict[str, Callable[[Tensor], Tensor]]:
    ao = import_module("torchao.quantization")
    mx, nv = (import_module(f"torchao.prototype.mx_formats.{name}_tensor") for name in ("mx", "nvfp4"))
    if method == "fp8":
        return {"by row": lambda w: ao.Float8Tensor.from_hp(w, granularity=ao.PerRow()).dequantize()}
    if method == "nvfp4":

        def nvfp4(w: Tensor) -> Tensor:
            scale = nv.per_tensor_amax_to_scale(w.abs().max())
            return nv.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=scale).dequantize(torch.float32)

        return {"with a tensor scale": nvfp4}
    element = torch.float8_e4m3fn if method == "mxfp8" else torch.float4_e2m1fn_x2

    def under(mode: Any) -> Callable[[Tensor], Tensor]:
        return lambda w: mx.MXTensor.to_mx(w, element, 32, mode).dequantize(torch.float32)

    return {mode.name.lower(): under(mode) for mode in mx.ScaleCalculationMode}


class Pictures:
    """Scores pipelines against the unquantized one, on seeds from 0, which tuning and calibration never use."""

    def __init__(
        self, model: Any, prompts: list[str] | None, seeds: int, dtype: torch.dtype = torch.float32, **sampling: Any
    ) -> None:
        self.model, self.dtype = model, dtype
        self.options: dict[str, Any] = {"steps": None, "scheduler": None, "arguments": None} | sampling
        self.scorer = Scorer.create(Gates.model_validate({"max_lpips": 1}), MetricOptions(), best_device())
        self.sampling = Sampling.of_live(self.load(), prompts=prompts, seeds=seeds, **self.options)
        self.expected = self._generate(self.load())
        self.rows: dict[str, dict[str, str]] = {}

    def load(self, recipe: Any = None) -> Any:
        return dqc.load(self.model, recipe, dtype=self.dtype)

    def add(self, name: str, pipe: Any) -> None:
        scores = [self.scorer.score(name, *pair) for pair in zip(self.expected, self._generate(pipe), strict=True)]
        lpips, psnr = fmean(score.lpips or 0 for score in scores), fmean(score.psnr for score in scores)
        self.rows[name] = {"MB": f"{dqc.plan_of(pipe).bytes / 1e6:.2f}", "LPIPS": f"{lpips:.4f}", "PSNR": f"{psnr:.1f}"}

    def add_tuned(self, name: str, base: Any, prompts: list[str] | None = None, **budget: Any) -> None:
        tuning = dqc.tune(self.model, base, prompts, dtype=self.dtype, **self.options, **budget)
        self.add(name, pipe := self.load(tuning.recipe))
        methods = Counter(row.method for row in dqc.plan_of(pipe) if row.spec)
        self.rows[name] |= {
            "Layers": ", ".join(f"{count} {method}" for method, count in methods.items()),
            "Tuning": f"{'passed' if tuning.passed else 'missed'}, in {tuning.seconds:.0f} s",
        }

    def table(self) -> Table:
        method = f"Means of {len(self.expected)} pictures of {self.options['steps']} steps, against unquantized ones."
        return Table(method=method, subject="Recipe", rows=self.rows)

    def _generate(self, pipe: Any) -> list[Media]:
        generator = Generator(pipe, self.sampling, CPU, self.dtype)
        return [generator.generate(sample).media for sample in self.sampling.samples]


DDIM: dict[str, Any] = {"steps": 10, "scheduler": "DDIMScheduler"}


def image(samples: int = 16) -> Table:
    """The UNet, beside SDNQ."""
    pictures = Pictures(DDPM, None, samples, **DDIM)
    for method in ("int8", "w4a8", "mxfp4", "nvfp4"):
        pictures.add(method, pictures.load(method))
    pictures.add("int8, unrotated", pictures.load({"method": "int8", "rotation": False}))
    for method in ("int8", "int4") if find_spec("sdnq") else ():
        pipe = pictures.load()
        sdnq(pipe.unet, dqc.plan_of(pictures.load("int8")), method, use_quantized_matmul=False)
        pictures.add(f"SDNQ {method}", pipe)
    return pictures.table()


def tuned_image(
    method: str = "w4a8", max_size: str = "23MB", max_lpips: float | None = None, samples: int = 16
) -> Table:
    """The UNet, tuned for size. It takes minutes."""
    pictures = Pictures(DDPM, None, samples, **DDIM)
    pictures.add_tuned(f"{method}, tuned", method, max_size=max_size, max_lpips=max_lpips, seeds=4)
    return pictures.table()


def toy() -> Table:
    """Ways to mend MXFP4 on the toy."""
    draw = random.Random(0)
    parts = [list(options) for options in (COLORS, TEXTURES, SHAPES, POSITIONS, GROUNDS)]
    prompts = list(dict.fromkeys("a {} {} {} at the {} on {}".format(*map(draw.choice, parts)) for _ in range(120)))
    sampling: dict[str, Any] = {"steps": TOY_STEPS, "arguments": TOY_ARGUMENTS}
    pictures = Pictures(TOY_FLUX, prompts[:64], 1, torch.bfloat16, **sampling)
    calibration = {"prompts": prompts[64:80], **sampling}
    pictures.add("mxfp4", plain := pictures.load("mxfp4"))
    variants: dict[str, dict[str, Any]] = {
        "mxfp4, first 3 of 8 steps wide": {"wide_steps": {"first": 3}},
        "mxfp4 gptq": {"gptq": True, "calibration": calibration},
    }
    for name, keys in variants.items():
        pictures.add(name, pictures.load({"method": "mxfp4", **keys}))
    pictures.add_tuned("mxfp4, tuned", "mxfp4", prompts[80:112], max_size=int(1.15 * dqc.plan_of(plain).bytes))
    return pictures.table()


if __name__ == "__main__":
    with torch.no_grad():
        run(text, weights, image, tuned_image, toy)
