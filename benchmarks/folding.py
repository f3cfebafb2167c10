"""What folding the modulation saves at real sizes, and what it costs on a trained UNet."""

from __future__ import annotations

import math
from pathlib import Path

import diffusers
import torch
from torch import Tensor

import dqc
from benchmarks.table import Table, run
from dqc.checkpoint.lazy_tensors import Computed
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.loading.choices import Choices
from dqc.loading.folding import Folding
from dqc.loading.stream import Stream
from dqc.models.classes import build_on_meta
from dqc.plan import Plan
from dqc.planning import convert
from dqc.planning.description import describe

CASES = (
    ("MiniMax-H3", "MiniMaxH3Transformer3DModel", "int8"),
    ("MiniMax-H3", "MiniMaxH3Transformer3DModel", "w4a8"),
    ("Qwen-Image", "QwenImageTransformer2DModel", "int8"),
    ("HunyuanVideo 1.5", "HunyuanVideo15Transformer3DModel", "int8"),
)
UNET = "google/ddpm-cifar10-32"


def random_tensor(like: Tensor, seed: int) -> ReadableTensor:
    """With the spread that torch starts a layer with. Only the rows that are read are drawn."""
    columns = like[0].numel()
    spread = (3 * like.shape[-1]) ** -0.5

    def rows(start: int, stop: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed * 100_003 + start)
        return (spread * torch.randn(stop - start, columns, generator=generator)).to(like.dtype)

    return Computed(Path(), like.dtype, tuple(like.shape), rows)


def real_size_plan(class_name: str, recipe: dqc.Recipe, is_fitted: bool) -> Plan:
    """In BF16, with the rank that random weights need, or else with the bound that a dry run gives."""
    model = build_on_meta(getattr(diffusers, class_name), {}, torch.bfloat16)
    stored = {name: random_tensor(like, seed) for seed, (name, like) in enumerate(model.named_parameters())}
    choices = Choices.of(recipe, {"": recipe}, {"": model})
    if is_fitted:
        choices = choices.folded(lambda _: Stream(model, stored), lambda _: torch.device("cpu"))
    choices = choices.bounded
    for folding in choices.foldings.values():
        Folding(folding.fold).applied_to(Stream(model, stored))
    for name, decision in choices.selection[""].items():
        if decision.spec:
            convert.install(model, name, decision.spec)
    return describe({"": model}, choices.selection)


@torch.no_grad()
def unet_snr_db(recipe: dqc.Recipe, dtype: torch.dtype, timesteps: int) -> tuple[float, Plan]:
    """Of the trained UNet's output against FP32, on noised random patterns at evenly spaced timesteps."""
    generator, times = torch.Generator().manual_seed(0), torch.linspace(0, 999, timesteps).long()
    patterns = torch.nn.functional.interpolate(torch.rand(timesteps, 3, 4, 4, generator=generator), 32, mode="bicubic")
    noise = torch.randn(patterns.shape, generator=generator)
    samples = diffusers.DDPMScheduler().add_noise(2 * patterns - 1, noise, times)
    expected = diffusers.UNet2DModel.from_pretrained(UNET)(samples, times).sample
    model = diffusers.UNet2DModel.from_pretrained(UNET, torch_dtype=dtype)
    plan = dqc.quantize(model, recipe)
    errors = model(samples.to(dtype), times).sample.float() - expected
    return -20 * math.log10(errors.norm() / expected.norm()), plan


def folding(timesteps: int = 16) -> Table:
    rows = {}
    for name, class_name, method in CASES:
        recipe = dqc.Recipe.of(method)
        unfolded = real_size_plan(class_name, recipe.with_keys(fold_modulation=False), is_fitted=False)
        folded = real_size_plan(class_name, recipe, is_fitted=True)
        rows[f"{name} `{method}`, GB"] = {
            "Unfolded": f"{unfolded.bytes / 1e9:.1f}",
            "Folded": f"{folded.bytes / 1e9:.1f}",
        }
    scores = rows["UNet `int8`, dB"] = {}
    for column, folds in (("Unfolded", False), ("Folded", True)):
        recipe = dqc.Recipe(method="int8", include=("*.time_emb_proj",), fold_modulation=folds)
        scores[column] = f"{unet_snr_db(recipe, torch.bfloat16, timesteps)[0]:.1f}"
    method = (
        "Sizes are plans at real size, with the rank that random weights need. "
        f"The UNet runs in BF16 with its time layers quantized, and its output is scored at {timesteps} timesteps."
    )
    return Table(method=method, subject="Model", rows=rows)


if __name__ == "__main__":
    run(folding)
