"""The model card, and `dqc quantize --report`."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import dqc
from dqc.generation.prompts import builtin_prompts
from dqc.io.sizes import format_bytes
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import ONE_STEP_FLAGS, dqc_command

BASE_CARD = """---
license: other
license_name: toy-non-commercial
license_link: LICENSE.md
pipeline_tag: text-to-image
tags: [flux, dqc, [nested]]
extra_gated_prompt: Ask first.
---
"""
PROMPTS = ("--prompt", "my secret fox", "--prompt", builtin_prompts()[0])
FEW = ("--include", "transformer_blocks.0.attn.*")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = shutil.copytree(TOY_FLUX, tmp_path_factory.mktemp("private") / "toy")
    (folder / "README.md").write_text(BASE_CARD)
    return folder


@pytest.fixture(scope="module")
def report(base, tmp_path_factory):
    """Of a method, of a lone model's checkpoint, and of files for ComfyUI."""
    folder = tmp_path_factory.mktemp("private")
    quantize(base / "transformer", folder / "lone", "-m", "mxfp8", *FEW)
    quantize(base, folder / "comfy", "-m", "fp8", "--format", "comfyui")
    candidates = "int8", folder / "lone", folder / "comfy"
    with pytest.MonkeyPatch.context() as patch:  # No LPIPS, which would need a download.
        patch.setenv("TORCH_HOME", str(folder / "torch"))
        patch.setattr("dqc.tools.metrics.backbone.HUB_FILE", "in-no-cache.safetensors")
        flags = *PROMPTS, *ONE_STEP_FLAGS, "--probes", 0, "--offline"
        assert dqc_command("compare", base, *candidates, *flags, "-o", folder / "report").exit_code == 0
    return folder / "report"


def quantize(source, out, *flags):
    return dqc_command("quantize", source, "-o", out, *flags)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_a_card_has_the_sizes_licence_tags_and_how_to_load(base, tmp_path):
    assert quantize(base, tmp_path / "out", "-m", "fp8", *FEW).exit_code == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "toy-non-commercial")
    assert card.data.tags == ["flux", "dqc", "quantized"]
    assert "Ask first" not in card.content
    assert f"| total | {format_bytes(size_of(tmp_path / 'out'))} | {format_bytes(size_of(base))} |" in card.text
    assert "dqc.load(" in card.text
    assert "Quality" not in card.text


@pytest.mark.slow
def test_a_report_lists_each_candidates_size_on_disk(base, report):
    method, lone, _ = dqc.Report.load(report).candidates
    assert lone.file_bytes == size_of(report.with_name("lone"))
    assert lone.disk_bytes == size_of(base) - size_of(base / "transformer") + lone.file_bytes
    assert method.file_bytes is None
    assert f"| {format_bytes(lone.file_bytes)} |" in (report / "report.md").read_text()


@pytest.mark.slow
def test_a_report_puts_scores_and_pictures_on_the_card_and_nothing_private(base, report, tmp_path):
    out = tmp_path / "out"
    assert quantize(base, out, "-m", "int8", "--report", report).exit_code == 0
    entry, card = dqc.Report.load(report).candidates[0], (out / "README.md").read_text()
    assert entry.disk_bytes == pytest.approx(size_of(out), rel=0.03)
    assert f"{entry.psnr.mean:.1f}" in card
    assert "num_inference_steps=1" in card
    assert builtin_prompts()[0][:20] in card
    worst = max(entry.samples, key=dqc.Report.load(report).gates.severity)
    for side, image in (("base", worst.reference_image), ("quantized", worst.image)):
        assert f'src="card-pictures/worst-{side}.png"' in card
        assert (out / f"card-pictures/worst-{side}.png").read_bytes() == (report / image).read_bytes()
    for path in out.rglob("?*.*"):
        assert not any(secret in path.read_bytes() for secret in (b"secret fox", bytes(base.parent), bytes(report)))
    assert dqc_command("inspect", out, "--verify").exit_code == 0
    (out / "README.md").write_text("mine")
    assert "Move it first" in quantize(base, out, "-m", "int8", "--report", report, "--force").stderr
    assert (out / "README.md").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "source", "flags"), [(1, "transformer", ("mxfp8", *FEW)), (2, "", ("fp8", "--format", "comfyui"))]
)
def test_a_checkpoints_scores_hold_for_the_same_files_written_again(base, report, tmp_path, index, source, flags):
    assert quantize(base / source, tmp_path / "out", "-m", *flags, "--report", report).exit_code == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert f"{dqc.Report.load(report).candidates[index].psnr.mean:.1f}" in card.text
    assert card.data.license == "other"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--no-rotation",), ("--dtype", "float32"), ("--step-cache", "0.5")], ids=str)
def test_a_report_of_another_recipe_is_refused_and_nothing_is_left(base, report, tmp_path, flags):
    result = quantize(base, tmp_path / "out", "-m", "int8", *flags, "--report", report)
    assert result.exit_code == 2
    assert "other weights" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_report_holds_for_a_copy_of_its_base_and_not_once_a_weight_differs(base, report, tmp_path):
    flags = shutil.copytree(base, tmp_path / "copy"), tmp_path / "out", "-m", "int8", "--report", report, "--dry-run"
    assert quantize(*flags).exit_code == 0
    state = load_file(file := tmp_path / "copy/transformer/diffusion_pytorch_model.safetensors")
    state = {name: tensor.clone() for name, tensor in state.items()}
    state["proj_out.weight"][3, 5] += 1
    save_file(state, file)
    assert "against other weights" in quantize(*flags).stderr


@pytest.mark.slow
def test_an_edited_or_older_report_is_refused(base, report, tmp_path):
    copy = shutil.copytree(report, tmp_path / "report")
    document = json.loads((copy / "report.json").read_text())
    flags = base, tmp_path / "out", "-m", "int8", "--report", copy
    document["candidates"][0]["psnr"]["mean"] = 99
    (copy / "report.json").write_text(json.dumps(document))
    assert "not as dqc wrote it" in quantize(*flags).stderr
    del document["reference"]["weights_keys"]
    (copy / "report.json").write_text(json.dumps(document))
    assert "does not say which weights" in quantize(*flags).stderr
