import re

import diffusers
import pytest
import torch

import dqc
from benchmarks.gpu_check.__main__ import SHARES
from dqc.backends import BACKENDS
from dqc.checkpoint import maker_tables
from dqc.checkpoint.foreign import comfy_models
from dqc.loading.choices import Choices
from dqc.models import tokens
from dqc.models.classes import build_on_meta
from dqc.speedups import SPEEDUPS
from tests.support.manual import ROOT, run_page

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(sh|python|yaml)", (ROOT / page).read_text())]
MOST_WORDS = 18_000
# The names in the table of models, and diffusers' classes for them.
CLASSES = {
    "FLUX.1": "FluxTransformer2DModel",
    "FLUX.2": "Flux2Transformer2DModel",
    "FLUX 3": "Flux3Transformer2DModel",
    "Chroma": "ChromaTransformer2DModel",
    "Qwen-Image": "QwenImageTransformer2DModel",
    "Qwen-Image 2.1": "QwenImage21Transformer2DModel",
    "Z-Image": "ZImageTransformer2DModel",
    "Krea 2": "Krea2Transformer2DModel",
    "Ideogram 4": "Ideogram4Transformer2DModel",
    "Cosmos 2": "CosmosTransformer3DModel",
    "Anima": "CosmosTransformer3DModel",
    "PixArt": "PixArtTransformer2DModel",
    "SD3": "SD3Transformer2DModel",
    "SDXL": "UNet2DConditionModel",
    "SD 1.5": "UNet2DConditionModel",
    "Wan": "WanTransformer3DModel",
    "Wan VACE": "WanVACETransformer3DModel",
    "MiniMax-H3": "MiniMaxH3Transformer3DModel",
    "HunyuanVideo": "HunyuanVideoTransformer3DModel",
    "HunyuanVideo 1.5": "HunyuanVideo15Transformer3DModel",
    "LTX-Video": "LTXVideoTransformer3DModel",
    "LTX-2": "LTX2VideoTransformer3DModel",
    "CogVideoX": "CogVideoXTransformer3DModel",
}


def classes_with(column):
    """Those whose cell in that column of the table of models is not "no"."""
    text = re.search(r"(?s)\| Family \|.*?\n\n", (ROOT / "docs/support.md").read_text())[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in text.strip().splitlines())
    assert sorted(name for row in rows for name in row[0].split(", ")) == sorted(CLASSES)
    index = next(index for index, heading in enumerate(header) if column in heading)
    return {CLASSES[name] for row in rows if row[index] != "no" for name in row[0].split(", ")}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page != "docs/vllm.md"])
def test_the_examples_run(page, tmp_path, monkeypatch, with_lpips):
    assert run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_pages_that_the_source_names_exist():
    files = [file for folder in ("dqc", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert named - set(PAGES) == set()


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []


def test_the_manual_keeps_to_its_length():
    """Words are counted as `wc -w` counts them."""
    assert sum(len((ROOT / page).read_text().split()) for page in PAGES) <= MOST_WORDS


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api", dqc.__all__),
        ("recipes", [*dqc.Recipe.model_fields, *SPEEDUPS]),
        ("backends", [name for name in BACKENDS if not name.startswith("trellis_")]),
        ("gpu-check", SHARES),
    ],
)
def test_every_name_that_users_type_is_explained(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("column", "known"),
    [("Original names", maker_tables.FAMILIES), ("Sparse", tokens.LAYOUTS), ("ComfyUI", comfy_models.DENOISERS)],
)
def test_the_table_of_models_says_what_the_code_lists(column, known):
    assert classes_with(column) == known.keys() & CLASSES.values()


@pytest.mark.slow
@pytest.mark.parametrize("class_name", sorted(set(CLASSES.values())))
def test_the_table_of_models_says_which_default_configs_fold(class_name):
    model, recipe = build_on_meta(getattr(diffusers, class_name), {}, torch.bfloat16), dqc.Recipe.of("int8")
    is_folded = bool(Choices.of(recipe, {"": recipe}, {"": model}).bounded.foldings)
    assert is_folded == (class_name in classes_with("Folding"))
