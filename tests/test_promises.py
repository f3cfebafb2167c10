"""What a release promises to every later one. Add to the files in tests/fixtures, but never change one."""

import json
import re
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

import dqc
from dqc.checkpoint import manifest
from dqc.checkpoint.layout import QuantizationConfig
from dqc.cli.main import app
from dqc.loading.file_to_file import quantize_files
from tests.support import folding
from tests.support.mixtures import run_nucleus
from tests.support.models import RECIPES, flux, relative_error, run_flux

FIXTURES = Path(__file__).with_name("fixtures")
VERSION_1, VERSION_2, VERSION_3 = (FIXTURES / f"version-{number}" for number in (1, 2, 3))


def test_the_manual_lists_each_public_name_and_command():
    manual = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    commands = [f"dqc {name}" for name in typer.main.get_command(app).commands]
    assert [name for name in (*dqc.__all__, *commands) if not re.search(rf"\b{name}\b", manual)] == []
    assert all(getattr(dqc, name) for name in dqc.__all__)


@pytest.mark.parametrize("name", sorted(path.name for path in (VERSION_1 / "checkpoints").iterdir()))
def test_checkpoints_of_version_1_compute_what_they_did(name):
    folder = VERSION_1 / "checkpoints" / name
    assert manifest.verify(folder) == 2
    model, expected = dqc.load(folder, dtype="float32"), load_file(VERSION_1 / "outputs.safetensors")
    with dqc.denoising_step(0, 4):
        assert relative_error(run_flux(model), expected[name]) < 0.2 * relative_error(expected[name], expected["dense"])


@pytest.mark.parametrize(("name", "run"), [("speedups", run_flux), ("experts", run_nucleus)])
def test_checkpoints_of_version_2_compute_what_they_did(name, run):
    folder = VERSION_2 / "checkpoints" / name
    assert manifest.verify(folder) == 2
    model, stored = dqc.load(folder, dtype="float32"), load_file(VERSION_2 / "outputs.safetensors")
    with dqc.denoising_step(0, 4), torch.no_grad():
        assert relative_error(run(model), stored[name]) < 0.2 * relative_error(stored[name], stored[f"{name}.dense"])
    assert QuantizationConfig.of(dqc.load(folder)).to_dict() | {"format_version": 2} == stored_config(folder)
    assert bool(QuantizationConfig.of(model).speedups) == (name == "speedups")


def test_a_checkpoint_of_version_3_keeps_its_dtypes_and_computes_what_it_did():
    folder, stored = VERSION_3 / "dtypes", load_file(VERSION_3 / "outputs.safetensors")
    assert manifest.verify(folder) == 6
    pipe = dqc.load(folder)
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.float16, torch.float32)
    assert relative_error(pipe.vae.decode(stored["latents"]).sample, stored["vae"]) < 1e-4
    output = pipe.transformer(stored["latents"], torch.tensor([5]), torch.tensor([1])).sample
    assert relative_error(output, stored["transformer"]) < 0.01


def opened_whole(name):
    """A checkpoint of version 3, and the outputs that it gave when it was written."""
    folder = VERSION_3 / "checkpoints" / name
    assert manifest.verify(folder) == 2
    model = dqc.load(folder)
    assert QuantizationConfig.of(model).to_dict() | {"format_version": 3} == stored_config(folder)
    return model, load_file(VERSION_3 / "checkpoint-outputs.safetensors")


def test_a_folded_checkpoint_of_version_3_computes_what_it_did():
    model, stored = opened_whole("folded")
    with dqc.denoising_step(0, 4):
        output = folding.run("MiniMax-H3", model)
    assert relative_error(output, stored["folded"]) < 0.2 * relative_error(stored["folded"], stored["folded.dense"])


def test_a_decoder_of_version_3_computes_what_it_did():
    vae, stored = opened_whole("decoder")
    convolution = vae.decoder.mid_block.resnets[0].conv1
    assert relative_error(convolution(stored["features"]), stored["convolution"]) < 1e-4
    # Over many layers a last bit tips some activations' codes, so another CPU may give other noise of the same size.
    error = relative_error(vae.decode(stored["latents"]).sample, stored["decoder.dense"])
    assert error == pytest.approx(relative_error(stored["decoder"], stored["decoder.dense"]), rel=0.25)


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_2, VERSION_3], ids=lambda folder: folder.name)
def test_stored_recipes_and_reports_open_whole(folder):
    stored = json.loads((folder / "recipe.report.json").read_text())
    assert only_keys_of(stored, dqc.Tuning.load(folder / "recipe.report.json").to_dict()) == stored
    assert dqc.Recipe.of(folder / "recipe.yaml").to_dict() == stored["recipe"]
    stored = json.loads((folder / "report.json").read_text())
    assert only_keys_of(stored, dqc.Report.load(folder).to_dict()) == stored


def only_keys_of(stored, opened):
    """Later releases add fields, at any depth."""
    if isinstance(stored, dict):
        return {key: only_keys_of(stored[key], opened[key]) for key in stored}
    if isinstance(stored, list):
        return [only_keys_of(*pair) for pair in zip(stored, opened, strict=True)]
    return opened


def test_checkpoints_are_byte_identical_on_any_number_of_threads(tmp_path):
    model, before = flux(0, 1), torch.get_num_threads()
    type(model).from_config(model.config, attention_head_dim=128, axes_dims_rope=(16, 56, 56)).save_pretrained(
        tmp_path / "source"
    )
    try:
        for name, recipe in RECIPES.items():
            for threads in (1, 3):
                torch.set_num_threads(threads)
                quantize_files(tmp_path / "source", dqc.Recipe.of(recipe), tmp_path / f"{name}-{threads}")
            assert len({(tmp_path / f"{name}-{threads}" / manifest.MANIFEST).read_text() for threads in (1, 3)}) == 1, (
                name
            )
    finally:
        torch.set_num_threads(before)
