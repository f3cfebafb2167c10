"""Today's families, each through every job from the command line."""

import json

import pytest
from PIL import Image

import dqc
from dqc.models.components import denoisers_of
from tests.support import whole_pipelines
from tests.support.cli import dqc_command

CLIP = "--arg", "num_frames=5", "--arg", "max_sequence_length=16"
SIZES = {
    "h3": ("--height", 32, "--width", 32, "--arg", "num_frames=22"),
    "ltx_2": ("--height", 32, "--width", 32, *CLIP),
    "wan_2_2": ("--height", 16, "--width", 16, *CLIP),
    "qwen_image_edit": ("--height", 32, "--width", 32, "--image", "input.png"),
}
SIZES |= {"ltx_2_modular": SIZES["ltx_2"], "wan_2_2_modular": SIZES["wan_2_2"]}
FAMILIES = [pytest.param(name, marks=pytest.mark.slow if name == "h3" else pytest.mark.sweep) for name in SIZES]


def result_of(*arguments):
    result = dqc_command(*arguments, "--json")
    assert result.exit_code == 0, result.stderr or result.stdout
    return json.loads(result.stdout)


@pytest.mark.parametrize("family", FAMILIES)
@whole_pipelines.small_h3_allowed()
def test_quantize_compare_tune_and_fit(family, without_lpips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dqc.tools.tune.sensitivity.CALLS", 2)
    monkeypatch.setattr("dqc.tools.tune.search.MOST_RECIPES", 2)
    # It would enlarge its input to a megapixel.
    editor = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit"
    monkeypatch.setattr(f"{editor}.calculate_dimensions", lambda area, ratio: (32, 32, None))
    Image.radial_gradient("L").convert("RGB").save("input.png")
    original = getattr(whole_pipelines, family)()
    original.save_pretrained("original")
    sampling = *SIZES[family], "--prompt", "a fox", "--steps", 5

    result_of("quantize", "original", "-m", "int8", "-o", "int8")
    assert {row.component for row in dqc.plan_of(dqc.load("int8")) if row.spec} == set(denoisers_of(original))

    (candidate,) = result_of("compare", "original", "int8/", *sampling, "--probes", 0, "-o", "report")["candidates"]
    assert 25 < candidate["psnr"]["mean"] < 100

    tuning = result_of("tune", "original", "-m", "w4a8", *sampling, "--min-psnr", 15, "-o", "small.yaml")
    assert tuning["confirmed"]["weight_bytes"] < tuning["base"]["weight_bytes"]
    # No prompt alone reaches H3's second denoiser, so nothing is known of what it can bear.
    assert not [layer for layer in tuning["raised"] if layer["name"].startswith("transformer_ref")]
    assert dqc.Recipe.of("small.yaml").overrides

    fixed = "-m", "int8", "--attention", "none"
    tuning = result_of("tune", "original", "--goal", "speed", *fixed, *sampling, "--min-psnr", 15, "-o", "fast.yaml")
    assert tuning["confirmed"]["psnr"]["mean"] >= 15
    assert result_of("quantize", "original", "--recipe", "fast.yaml", "--dry-run")["components"]

    fit = result_of("fit", "original", "--card", "rtx4090", *SIZES[family])
    assert fit["options"][0]["fits"]
    assert not [note for note in fit["notes"] if "guessed" in note]
