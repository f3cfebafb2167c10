import re

import pytest

import dqc
from tests.support.manual import ROOT, run_page

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(sh|python|yaml)", (ROOT / page).read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page != "docs/vllm.md"])
def test_the_examples_run(page, tmp_path, monkeypatch, with_lpips):
    assert run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_and_recipe_key_is_explained():
    for page, names in (("docs/api.md", dqc.__all__), ("docs/recipes.md", dqc.Recipe.model_fields)):
        assert [name for name in names if name not in (ROOT / page).read_text()] == []
