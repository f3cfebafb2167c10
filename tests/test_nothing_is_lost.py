"""Replacing an output, resuming one, and reading what was damaged since it was written."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint import journal, manifest
from dqc.generation.generator import Generator
from dqc.io.cache import Cache
from dqc.loading import stream
from dqc.loading.file_to_file import quantize_files
from dqc.planning import convert
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.tune import output
from tests.support.cli import dqc_command
from tests.support.models import CALIBRATION, QUICK, flux, paint, run_flux, toy

pytestmark = pytest.mark.usefixtures("without_lpips")
INT8 = dqc.Recipe.of("int8")
WEIGHTS = "diffusion_pytorch_model.safetensors"
CALIBRATED = {"method": "mxfp4", "gptq": True, "include": ["*_blocks.0.attn.to_q"], "calibration": CALIBRATION}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def zero_second_half(path):
    raw = path.read_bytes()
    path.write_bytes(raw[: len(raw) // 2].ljust(len(raw), b"\0"))


def at_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def counting(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("can_swap", [True, False])
def test_force_replaces_only_what_dqc_wrote(flux_folder, tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr("dqc.io.publish._exchange", lambda *folders: False)
    quantize_files(flux_folder, INT8, out := tmp_path / "out", shard_bytes=100_000)
    mine = {".git/HEAD": "ref", "README.md": "my words", "recipe.yaml": "method: fp8", "notes/a.safetensors": "x"}
    put(out, mine)
    (out / ".git" / "refs").mkdir()
    (out / "link").symlink_to("notes")
    assert dqc_command("quantize", flux_folder, "--recipe", out / "recipe.yaml", "-o", out, "--force").exit_code == 0
    assert {name: (out / name).read_text() for name in mine} == mine
    assert ((out / ".git" / "refs").is_dir(), os.readlink(out / "link")) == (True, "notes")
    assert [path.name for path in out.glob("*.safetensors*")] == [WEIGHTS]
    assert (manifest.verify(out), {row.method for row in dqc.plan_of(dqc.load(out))}) == (2, {"fp8", "none"})


def test_a_users_file_in_the_way_stops_the_replacement(flux_folder, tmp_path):
    quantize_files(flux_folder, INT8, tmp_path / "out", shard_bytes=100_000)
    put(tmp_path / "out", {WEIGHTS: "mine"})
    with pytest.raises(dqc.DqcError, match="dqc did not write it"):
        quantize_files(flux_folder, INT8, tmp_path / "out", force=True)
    assert (tmp_path / "out" / WEIGHTS).read_text() == "mine"


@pytest.mark.slow
def test_a_new_report_replaces_only_the_earlier_ones_files(tmp_path):
    earlier = dqc.compare(TOY_FLUX, "fp8", TOY_PROMPTS[:1], out=tmp_path, probes=0, **QUICK)
    edits = [(name, "mine") for name in ("report.md", "report.html", earlier.files[0])]
    edits += [("report.json", json.dumps(earlier.to_dict() | edit)) for edit in ({"checksums": {}}, {"notes": ["a"]})]
    for name, text in edits:
        written = (tmp_path / name).read_bytes()
        put(tmp_path, {name: text})
        with pytest.raises(dqc.DqcError, match="Move or delete"):
            dqc.compare(TOY_FLUX, "none", TOY_PROMPTS[:1], out=tmp_path, probes=0, **QUICK)
        assert (tmp_path / name).read_text() == text
        (tmp_path / name).write_bytes(written)
    put(tmp_path, mine := {"images/mine.png": "a", "images/0-reference/00007.png": "b", "notes.md": "c"})
    dqc.compare(TOY_FLUX, "none", TOY_PROMPTS[:1], out=tmp_path, probes=0, **QUICK)
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert sorted(os.listdir(tmp_path / "images")) == ["0-reference", "1-none", "mine.png"]


def test_force_keeps_a_file_that_was_changed_and_refuses_before_any_work(flux_folder, tmp_path, monkeypatch):
    quantize_files(flux_folder, INT8, out := tmp_path / "out")
    monkeypatch.delattr(stream, "quantize_pieces")
    for name in (WEIGHTS, "config.json"):
        put(out, {name: "mine"})
        with pytest.raises(dqc.DqcError, match=f"{name} is not as dqc wrote it"):
            quantize_files(flux_folder, INT8, out, force=True)
        assert (out / name).read_text() == "mine"
        (out / name).unlink()
    monkeypatch.undo()
    quantize_files(flux_folder, INT8, out, force=True)
    assert manifest.verify(out) == 2


def test_an_edited_page_of_a_tuning_stays_and_its_reports_hold_no_path(tmp_path):
    tuning = dqc.Tuning.load(Path(__file__).with_name("fixtures") / "version-2" / "recipe.report.json")
    picture = str(tmp_path / "alice" / "client.png")
    tuning.recipe = tuning.recipe.with_keys(calibration={"arguments": {"image": [picture]}})
    for _ in range(2):
        with output.work_folder(out := tmp_path / "recipe.yaml", True, (), True):
            output.publish(tuning, [], out)
    assert [path.name for path in tmp_path.iterdir() if "alice" in path.read_text()] == ["recipe.yaml"]
    put(tmp_path, {"recipe.report.html": "mine"})
    with pytest.raises(dqc.DqcError, match="may be yours"), output.work_folder(out, True, (), True):
        pass


def test_a_checkpoint_is_not_written_under_a_files_name(flux_folder, tmp_path):
    with pytest.raises(dqc.DqcError, match="--format comfyui"):
        quantize_files(flux_folder, INT8, tmp_path / "flux.safetensors")
    assert os.listdir(tmp_path) == []


def test_tune_keeps_a_strangers_file_of_its_reports_name(tmp_path):
    put(tmp_path, {"recipe.report.html": "mine"})
    with pytest.raises(dqc.DqcError, match="not a report of dqc tune"):
        dqc.tune(TOY_FLUX, "int8", min_psnr=9, out=tmp_path / "recipe.yaml", force=True, **QUICK)


def test_a_source_that_is_replaced_meanwhile_gives_no_blend(tmp_path, monkeypatch):
    flux().save_pretrained(tmp_path / "source")
    other = {name: -tensor for name, tensor in load_file(tmp_path / "source" / WEIGHTS).items()}
    at_call(monkeypatch, stream, "quantize_pieces", 5, lambda: save_file(other, tmp_path / "source" / WEIGHTS))
    with pytest.raises(dqc.DqcError, match="while it was being read"):
        quantize_files(tmp_path / "source", INT8, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("harm", [os.unlink, zero_second_half, lambda path: os.truncate(path, 20_000)])
def test_a_resumed_run_trusts_nothing_that_is_gone(flux_folder, tmp_path, monkeypatch, harm):
    quantize_files(flux_folder, INT8, tmp_path / "whole")
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_ENTRIES", -1)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    at_call(monkeypatch, stream, "quantize_pieces", 20, interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize_files(flux_folder, INT8, tmp_path / "out")
    harm(tmp_path / ".out.partial" / WEIGHTS)
    quantize_files(flux_folder, INT8, tmp_path / "out")
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_damaged_calibrations_and_references_are_made_again(tmp_path, monkeypatch):
    def results():
        report = dqc.compare(TOY_FLUX, [CALIBRATED], TOY_PROMPTS[:1], probes=0, **QUICK)
        return report.candidates[0].psnr.mean

    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    expected = results()
    for name in ("calibration", "references"):
        zero_second_half(max(Cache.named(name).folder.iterdir(), key=os.path.getsize))
    assert results() == expected


def test_a_kill_during_calibration_leaves_no_recordings(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("DQC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    at_call(monkeypatch, Generator, "generate", 2, lambda: signal.raise_signal(signal.SIGKILL))
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # Threads do not survive a fork.
            toy(CALIBRATED)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(temporary.rglob("*")) == []


def test_load_refuses_damaged_codes_but_takes_a_swapped_vae_or_config(tmp_path):
    quantize_files(TOY_FLUX, INT8, out := tmp_path / "out")
    expected, vae = paint(dqc.load(out)), out / "vae" / WEIGHTS
    save_file({name: tensor * 0.9 for name, tensor in load_file(vae).items()}, vae)
    (config := out / "transformer" / "config.json").write_text(config.read_text() + "\n")
    assert not torch.equal(paint(dqc.load(out)), expected)
    zero_second_half(out / "transformer" / WEIGHTS)
    for options in ({}, {"subfolder": "transformer"}):
        with pytest.raises(dqc.DqcError, match="has changed since it was written"):
            dqc.load(out, **options)


@pytest.mark.parametrize("place", [(stream, "quantize_pieces", 7), (convert, "choose_backends", 1)])
def test_an_error_halfway_leaves_the_model_as_it_was(monkeypatch, place):
    model = flux()
    modules, expected = list(model.modules()), run_flux(model)
    at_call(monkeypatch, *place, interrupt)
    with pytest.raises(KeyboardInterrupt):
        dqc.quantize(model, "int8")
    assert list(model.modules()) == modules
    assert torch.equal(run_flux(model), expected)


def test_a_checkpoint_has_a_model_card_and_no_local_path(tmp_path):
    source = shutil.copytree(TOY_FLUX, tmp_path / "models--owner--toy" / "snapshots" / "abc")
    notes = {"_name_or_path": str(source), "special_tokens_map_file": str(source / "special_tokens_map.json")}
    for config in (source / "vae" / "config.json", source / "tokenizer" / "tokenizer_config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | notes))
    put(source, {"tokenizer/.cache/download.metadata": str(source)})
    recipe = {"method": "int8", "ignore": ["*.ff.*"]}
    quantize_files(source, dqc.Recipe.of(recipe), tmp_path / "streamed")
    dqc.quantize(live := dqc.load(source), recipe)
    dqc.save(live, tmp_path / "saved")
    dqc.save(dqc.load(tmp_path / "streamed"), tmp_path / "saved again")
    for name in ("streamed", "saved", "saved again"):
        card = ModelCard.load(tmp_path / name / "README.md")
        assert (card.data.base_model, "- '*.ff.*'" in card.text, "dqc.load(" in card.text) == ("owner/toy", True, True)
        assert not [path for path in (tmp_path / name).rglob("?*.*") if bytes(tmp_path) in path.read_bytes()]


def test_a_recipe_file_and_the_same_flags_give_the_same_plan(flux_folder, tmp_path):
    put(tmp_path, {"recipe.yaml": "method: fp8\ngranularity: channel"})
    results = [
        dqc_command("quantize", flux_folder, *choice, "--format", "vllm-omni", "--dry-run")
        for choice in (("--recipe", tmp_path / "recipe.yaml"), ("-m", "fp8", "--granularity", "channel"))
    ]
    assert [(result.exit_code, result.output) for result in results] == [(2, results[1].output)] * 2
