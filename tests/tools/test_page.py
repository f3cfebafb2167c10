"""The page, in headless Chromium, with 500 pairs and a hostile prompt."""

import base64
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.report.markdown import render_markdown
from dqc.tools.report.page import write_page
from tests.support import pipelines
from tests.support.models import QUICK
from tests.support.sounds import music, write_clip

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
def browser():
    if BROWSER is None and not os.environ.get("CI"):
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=QUIET)


def opened(browser, path):
    page = browser.new_page(offline=True)
    page.complaints, allowed = [], (path.as_uri(), "data:")
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("request", lambda request: request.url.startswith(allowed) or page.complaints.append(request.url))
    page.goto(path.as_uri())
    return page


@pytest.fixture(scope="module")
def page(browser, report, folder):
    large = report.model_copy(deep=True)
    for candidate in large.candidates:
        candidate.samples *= 125
    write_page(large, folder / "report", folder / "alone.html")  # Away from the images folder.
    return opened(browser, folder / "alone.html")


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


@pytest.mark.usefixtures("without_lpips")
def test_clips_play_in_step_with_one_sound_and_have_spectrograms(browser, tmp_path):
    ramp = np.tile(np.arange(64, dtype=np.uint8)[:, None] * 4, (48, 1, 3))
    for side, gain in (("a", 1), ("b", 0.5)):
        (tmp_path / side).mkdir()
        write_clip(tmp_path / side / "x.mov", music(3) * gain, [np.roll(ramp, n, 1) for n in range(36)], 12)
    dqc.compare_folders(tmp_path / "a", tmp_path / "b", out=tmp_path / "report")
    page = opened(browser, shutil.copy(tmp_path / "report" / "report.html", tmp_path / "alone.html"))

    def each(expression):
        return page.locator("video").evaluate_all(f"all => all.map(clip => {expression})")

    page.wait_for_function("() => [...document.querySelectorAll('video')].every(clip => clip.readyState > 2)")
    assert each("clip.duration") == pytest.approx([3, 3], abs=0.05)
    left, right = (clip.bounding_box() for clip in page.locator("video").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]
    page.click(".transport button")
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(clip => clip.currentTime > 0.3)")
    assert each("clip.webkitAudioDecodedByteCount > 0") == [True, True]
    assert each("clip.muted") == [True, False]
    page.select_option(".transport select", label="reference")
    assert each("clip.muted") == [False, True]
    page.locator(".transport input").fill("0.5")
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(clip => clip.currentTime >= 1.5)")
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(clip => clip.paused)")
    page.locator(".transport input").fill("0.25")
    assert each("clip.currentTime") == pytest.approx([0.75, 0.75], abs=0.02)
    assert page.locator(".spectrograms img").evaluate_all("all => all.map(i => i.naturalWidth)") == [512] * 3
    assert page.complaints == []


@pytest.mark.usefixtures("without_lpips")
def test_an_edit_shows_its_input(browser, tmp_path):
    arguments = QUICK["arguments"] | {"image": Image.new("RGB", (64, 64), "red"), "strength": 1}
    options = {"steps": 1, "probes": 0, "arguments": arguments, "out": tmp_path}
    report = dqc.compare(pipelines.image_to_image(), "none", TOY_PROMPTS[:1], **options)
    (path,) = report.candidates[0].samples[0].inputs
    assert Image.open(tmp_path / path).getpixel((0, 0)) == (255, 0, 0)
    page = opened(browser, tmp_path / "report.html")
    assert page.locator(".inputs img").evaluate_all("all => all.map(i => i.naturalWidth)") == [64]
