"""Draw the manual's pictures from dqc's own reports: python -m benchmarks.pictures"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from skimage import data

import dqc
from dqc.io.sizes import format_bytes
from dqc.tools.demo import DEMO_STEPS, TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS, TOY_STEPS

DOCS = Path(__file__).parents[1] / "docs"
NETWORK = "vgg"
LEVELS = 0.01, 0.1, 0.2
# From mild to ruinous, so that each picture has a version near every level.
TOY_RECIPES = [{"method": method} for method in ("w4a8", "w3a8", "mxfp4")] + [
    {"method": method, "step_cache": steps} for method in ("int8", "mxfp4") for steps in ([0], [0, 1], [0, 4])
]
VAE, PHOTOGRAPH_SIDE = "stabilityai/sd-vae-ft-mse", 256
# Added to a photograph's latent, as a share of its standard deviation. A denoiser's error reaches a picture that way.
LATENT_NOISES = 0.035, 0.16, 0.28


class Tile(NamedTuple):
    file: Path
    caption: str


def compare_toy(recipes: Mapping[str, Any], prompts: Sequence[str], steps: int, out: Path) -> dqc.Report:
    candidates = {name: dqc.Recipe.of(recipe) for name, recipe in recipes.items()}
    sampling = {"steps": steps, "arguments": TOY_ARGUMENTS}
    return dqc.compare(TOY_FLUX, candidates, prompts, out=out, probes=0, lpips_network=NETWORK, **sampling)


def compare_photograph(out: Path) -> dqc.Report:
    """The photograph is scikit-image's cat, which is in the public domain."""
    vae, processor = AutoencoderKL.from_pretrained(VAE), VaeImageProcessor()
    photograph = ImageOps.fit(Image.fromarray(data.chelsea()), (PHOTOGRAPH_SIDE, PHOTOGRAPH_SIDE))
    latent = vae.encode(processor.preprocess(photograph)).latent_dist.mode()
    noise = latent.std() * torch.randn(latent.shape, generator=torch.Generator().manual_seed(0))
    folders = []
    for share in (0, *LATENT_NOISES):
        folders.append(folder := out.with_name(f"noise-{share}"))
        folder.mkdir()
        processor.postprocess(vae.decode(latent + share * noise).sample)[0].save(folder / "cat.png")
    return dqc.compare_folders(folders[0], folders[1:], out=out, lpips_network=NETWORK)


def ladder(report: dqc.Report, index: int, folder: Path) -> list[Tile]:
    """One sample's reference, and then its version that is nearest to each level."""
    samples: list[Any] = [candidate.samples[index] for candidate in report.candidates]
    tiles = [Tile(folder / samples[0].reference_image, "reference")]
    for level in LEVELS:
        distances = [abs(sample.lpips - level) for sample in samples]
        nearest = samples[distances.index(min(distances))]
        tiles.append(Tile(folder / nearest.image, f"LPIPS {nearest.lpips:.3f}"))
    return tiles


def draw(rows: Sequence[Sequence[Tile]], file: Path, inches: float, labels: Sequence[str] = ()) -> None:
    """`inches` is a tile's side, and `labels` stand before the rows."""
    size = inches * (len(rows[0]) + bool(labels)), (inches + 0.2) * len(rows)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]))
    for row, row_axes in zip(rows, grid, strict=True):
        for tile, axes in zip(row, row_axes, strict=True):
            axes.imshow(Image.open(tile.file), interpolation="nearest")
            axes.set(xticks=[], yticks=[], xlabel=tile.caption, frame_on=False)
    for label, axes in zip(labels, grid[:, 0], strict=False):
        axes.set_ylabel(label, rotation=0, ha="right", va="center", labelpad=10)
    # The quality is high enough that a JPEG's own error cannot be taken for the one that is shown.
    figure.savefig(file, dpi=100, pil_kwargs={"optimize": True, "quality": 92, "subsampling": 0})


def before_and_after(work: Path) -> None:
    computed = DEMO_STEPS // 2
    recipe = {"method": "w4a8", "step_cache": computed / DEMO_STEPS}
    report = compare_toy({"after": recipe}, TOY_PROMPTS[:5], DEMO_STEPS, work)
    samples = report.candidates[0].samples
    before = [Tile(work / sample.reference_image, "") for sample in samples]
    after = [Tile(work / sample.image, f"LPIPS {sample.lpips:.3f}") for sample in samples]  # type: ignore[attr-defined]
    sizes = [format_bytes(dqc.plan_of(dqc.load(TOY_FLUX, given).transformer).bytes) for given in (None, recipe)]
    labels = [
        f"Before: BF16\ndenoiser of {sizes[0]}\n{DEMO_STEPS} steps computed",
        f"After: w4a8, step cache\ndenoiser of {sizes[1]}\n{computed} steps computed",
    ]
    draw([before, after], DOCS / "before_after.png", 1.45, labels)


def lpips_levels(work: Path) -> None:
    toy = compare_toy({str(recipe): recipe for recipe in TOY_RECIPES}, TOY_PROMPTS[:1], TOY_STEPS, work / "toy")
    photograph = compare_photograph(work / "photograph")
    draw([ladder(toy, 0, work / "toy"), ladder(photograph, 0, work / "photograph")], DOCS / "lpips.jpg", 2.6)


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        before_and_after(Path(folder, "before-and-after"))
        lpips_levels(Path(folder))


if __name__ == "__main__":
    main()
