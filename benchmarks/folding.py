"""What folding the modulation saves at real sizes, and what it costs on a trained UNet: python -m benchmarks.folding"""

from __future__ import annotations

import math
from pathlib import Path

import diffusers
import torch
from torch import Tensor

import dqc
from dqc.checkpoint.lazy_tensors import Computed
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.loading.choices import Choices
from dqc.loading.folding import Folding
from dqc.loading.stream import Stream
from dqc.models.classes import build_on_meta
from dqc.plan import Plan
from dqc.planning import convert
from dqc.planning.description import describe

CLASSES = "MiniMaxH3Transformer3DModel", "QwenImageTransformer2DModel", "HunyuanVideo15Transformer3DModel"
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


def folded_why(plan: Plan) -> str:
    rows = [row for row in plan if row.folded_rank]
    return f"{len(rows)} layers, {rows[0].why}" if rows else "nothing folded"


def main() -> None:
    for class_name in CLASSES:
        for recipe in map(dqc.Recipe.of, ("int8", "w4a8")):
            unfolded = real_size_plan(class_name, recipe.with_keys(fold_modulation=False), is_fitted=False)
            bound, fitted = (real_size_plan(class_name, recipe, is_fitted) for is_fitted in (False, True))
            sizes = (f"{plan.bytes / 1e9:.2f}" for plan in (unfolded, bound, fitted))
            print(class_name, recipe.method, "GB unfolded, at most, folded:", *sizes, folded_why(fitted))
    for keys in ({}, {"include": "*.time_emb_proj"}):
        for dtype in (torch.bfloat16, torch.float32):
            for folds in (False, True):
                snr_db, plan = unet_snr_db(
                    dqc.Recipe.of({"method": "int8", "fold_modulation": folds} | keys), dtype, 16
                )
                print(UNET, dtype, keys, f"{snr_db:.2f} dB,", folded_why(plan))


if __name__ == "__main__":
    main()
