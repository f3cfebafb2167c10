"""The page, in headless Chromium, with 500 pairs and a hostile prompt."""

import base64
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.report.markdown import render_markdown
from dqc.tools.report.page import write_page
from tests.support.models import QUICK

pytestmark = pytest.mark.slow

HOSTILE = '</p><img src=x onerror="document.title=1"><script>document.title=1</script> | [a](b) $x^$ {{ 7*7 }} 量化'
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def report(folder, alexnet):
    candidates, prompts = {"int8": "int8", HOSTILE: "mxfp4"}, [HOSTILE, TOY_PROMPTS[0]]
    return dqc.compare(TOY_FLUX, candidates, prompts, out=folder / "report", probes=1, lpips_weights=alexnet, **QUICK)


@pytest.fixture(scope="module")
def page(report, folder):
    if BROWSER is None and not os.environ.get("CI"):
        pytest.skip("there is no Chromium")
    large = report.model_copy(deep=True)
    for candidate in large.candidates:
        candidate.samples *= 125
    write_page(large, folder / "report", folder / "alone.html")  # Away from the images folder.
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(offline=True)
        page.complaints = []
        page.on("pageerror", lambda error: page.complaints.append(error))
        page.on("request", lambda request: request.url.endswith("alone.html") or page.complaints.append(request.url))
        page.goto((folder / "alone.html").as_uri())
        yield page


def test_it_stands_alone_and_text_stays_text(page):
    assert page.title().startswith("dqc: ")
    assert HOSTILE in page.locator(".prompt").all_text_contents()
    assert "int8 is the closest" in page.inner_text("h1")
    assert page.locator("figure img").evaluate_all("all => all.map(plot => plot.naturalWidth > 0)") == [True] * 3
    assert page.complaints == []


def test_it_fits_a_phone_links_to_nothing_and_its_plots_hold_text(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate(
        "[document.documentElement, document.querySelector('.summary')].map(e => e.scrollWidth <= 360)"
    ) == [True, True]
    page.set_viewport_size({"width": 1280, "height": 720})
    assert page.locator("a").count() == 0
    svg = base64.b64decode(page.locator("figure img").first.get_attribute("src").partition(",")[2]).decode()
    assert "量化</text>" in svg


def test_the_worst_pair_comes_first_and_its_slider_moves(page, report):
    first = page.locator("article").first
    assert f"{report.candidates[1].lpips.max:.4f}" in first.inner_text()
    first.locator("input").fill("20")
    assert "20%" in first.locator(".candidate").evaluate("image => getComputedStyle(image).clipPath")
    page.wait_for_function("[...document.querySelector('article').querySelectorAll('img')].every(i => i.naturalWidth)")


def test_hundreds_of_pairs_are_paged_and_filtered(page):
    assert page.inner_text("#count") == "6 of 500 pairs"
    page.click("#more")
    assert page.locator("article:visible").count() == 30
    page.select_option("#candidate", label="int8")
    page.fill("#search", "RED striped")
    assert page.inner_text("#count") == "6 of 125 pairs"


def test_names_and_prompts_stay_out_of_markdown_and_file_names(report, folder):
    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render(render_markdown(report))
    assert "&lt;script&gt;" in html
    assert not any(tag in html for tag in ("<script", "<img", "<a "))
    assert all(path.stem.replace("-", "").isalnum() for path in (folder / "report").rglob("*"))
