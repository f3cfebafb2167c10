import json
import logging
import socket
from functools import partial

import pytest
import torch

import dqc
from dqc.cli.session import session
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.report.schema import Report
from tests.support.cli import TOY_FLAGS, dqc_command, python, torchrun
from tests.support.forks import forked_python, two_ranks
from tests.support.models import flux

pytestmark = pytest.mark.usefixtures("with_lpips")


def test_importing_dqc_and_asking_for_help_do_not_load_torch():
    script = "import sys, dqc.cli.main as m; m.app(['compare', '--help'], standalone_mode=False); print(*sys.modules)"
    output = python("-c", script).stdout
    assert "Example" in output
    assert not {"torch", "diffusers", "numpy"} & set(output.splitlines()[-1].split())


@pytest.mark.slow
def test_using_dqc_loads_no_optional_library_and_applies_no_patch():
    script = "import sys, dqc; dqc.quantize; print(*sys.modules)"
    modules = set(python("-c", script).stdout.split())
    assert "dqc.compile.inductor_patch" in modules
    assert not {"diffusers", "lpips", "vllm", "torch._inductor.sizevars"} & modules


def test_flags_a_file_and_a_dict_give_the_same_plan(flux_folder, tmp_path):
    recipe = {"method": "mxfp8", "activations": "none", "include": ["*blocks*"], "ignore": ["*.to_q", "*.to_k"]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    flags = "-m", "MXFP8", "--weight-only", "--include", "*blocks*", "--ignore", "*.to_q", "--ignore", "*.to_k"
    by_flags, by_file = (
        json.loads(dqc_command("quantize", flux_folder, *given, "--dry-run", "--json").stdout)
        for given in (flags, ("--recipe", tmp_path / "recipe.json"))
    )
    assert by_flags == by_file
    plan = dqc.quantize(flux().to(torch.bfloat16), recipe)
    assert [(row["name"], row["bytes"], row["why"]) for row in by_flags["layers"]] == [
        (r.name, r.bytes, r.why) for r in plan
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("quantize", TOY_FLUX, "-m", "int9", "--dry-run"), "Did you mean 'int8'"),
        (("quantize", TOY_FLUX, "-m", "int8"), "-o FOLDER"),
        (("quantize", TOY_FLUX, "--dry-run"), "either -m"),
        (("quantize", "/no/such/model", "-m", "int8", "--dry-run"), "neither a folder nor a hub id"),
        (("quantize", "no-such/model", "-m", "int8", "--dry-run", "--offline"), "Check the spelling"),
        (("compare", TOY_FLUX / "vae", "int8", "-o", "unused"), "whole pipeline"),
        (("compare", TOY_FLUX, "int8", "-o", "unused", "--arg", "seed"), "NAME=VALUE"),
    ],
)
def test_bad_input_is_status_2_with_no_traceback(arguments, message):
    result = dqc_command(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "Traceback" in dqc_command(*arguments, "--debug").stderr


def test_a_failed_run_is_status_3(monkeypatch, tmp_path):
    monkeypatch.setattr("diffusers.FluxTransformer2DModel.forward", lambda *arguments, **options: 1 / 0)
    result = dqc_command("compare", TOY_FLUX, "int8", "-o", tmp_path / "report", *TOY_FLAGS)
    assert result.exit_code == 3
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(("limit", "status"), [(0.5, 0), (1e-9, 1)])
def test_a_gate_sets_the_status(tmp_path, limit, status):
    flags = "--prompt", TOY_PROMPTS[0], "--probes", 0, "--max-lpips", limit, "--json"
    result = dqc_command("compare", TOY_FLUX, "mxfp4", "-o", tmp_path / "report", *TOY_FLAGS, *flags)
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (status, not status)


@pytest.mark.slow
def test_the_main_job_on_a_trained_model_from_the_hub(tmp_path):
    model, checkpoint = "google/ddpm-cifar10-32", tmp_path / "int8"
    assert dqc_command("quantize", model, "-m", "int8", "-o", checkpoint).exit_code == 0
    assert "files are as they were written" in dqc_command("inspect", checkpoint, "--verify").stdout
    assert "no checksums" in dqc_command("inspect", tmp_path / "one.safetensors", "--verify").stderr
    flags = "--scheduler", "DDIMScheduler", "--steps", 4, "--seeds", 1, "--probes", 0, "-o", tmp_path / "report"
    assert dqc_command("compare", model, checkpoint, "int8", "mxfp4", *flags).exit_code == 0
    report = Report.load(tmp_path / "report")
    stored, online, coarse = report.candidates
    assert 0 < stored.lpips.mean == online.lpips.mean
    assert stored.psnr.mean > coarse.psnr.mean > 10
    assert stored.weight_bytes < 0.52 * report.reference.weight_bytes


@pytest.mark.slow
def test_a_dry_run_on_the_hub_downloads_no_weights(tmp_path):
    arguments = "quantize", "google/ddpm-cifar10-32", "-m", "fp8", "--dry-run", "--json"
    result = python("-m", "dqc", *arguments, HF_HUB_CACHE=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["source_bytes"] == pytest.approx(143e6, rel=0.01)
    assert not list(tmp_path.rglob("*.safetensors"))


def under_torchrun(*arguments):
    result = python(*torchrun(2), *arguments, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    return [result.stdout]


@pytest.mark.slow
@pytest.mark.parametrize("launch", [two_ranks, pytest.param(under_torchrun, marks=pytest.mark.sweep)])
def test_two_ranks_give_the_scores_of_one_process(tmp_path, launch):
    sampling = *TOY_FLAGS, "--prompt", "a", "--seeds", 3
    arguments = "-m", "dqc", "compare", TOY_FLUX, "fp8", *sampling, "--no-cache", "--json", "-o", tmp_path / "report"
    printed = forked_python(*arguments).stdout, "".join(launch(*arguments))
    reports = [Report.model_validate_json(text) for text in printed]
    alone, shared = (report.candidates[0] for report in reports)
    assert reports[1].environment["ranks"] == "2"
    assert (shared.samples, shared.trajectory, shared.layers) == (alone.samples, alone.trajectory, alone.layers)
    assert all((tmp_path / "report" / sample.image).is_file() for sample in shared.samples)


def test_a_warning_is_shown_once_however_often_it_is_given(capsys):
    with session(as_json=False, debug=True):
        for message in ("a LoRA", "another", "a LoRA"):
            logging.getLogger("dqc.checkpoint").warning(message)
    assert capsys.readouterr().err == "Warning: a LoRA\nWarning: another\n"


@pytest.mark.slow
def test_the_demo_quantizes_compiles_and_compares_with_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: pytest.fail("the demo used the network"))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # tests/compile runs Inductor.
    monkeypatch.setattr("dqc.tools.demo.DEMO_STEPS", 3)
    monkeypatch.setattr("dqc.tools.demo.MIN_PSNR", 20)
    monkeypatch.setattr("dqc.tools.demo.TOY_PROMPTS", TOY_PROMPTS[:2])
    monkeypatch.setattr("dqc.tools.demo.BLOCK_ROUNDS", 1)
    result = dqc_command("demo", "-o", tmp_path / "demo")
    assert result.exit_code == 0, result.stderr
    assert "is a toy" in result.stdout
    assert "as fast in" in result.stdout
    assert "Where the speed comes from: compiling" in result.stdout
    assert str(tmp_path / "demo" / "report" / "report.html") in result.stdout
    report = Report.load(tmp_path / "demo" / "report")
    for model in (report.reference, *report.candidates):
        assert (model.eager.graphs, model.compiled.graphs) == (0, 2)
        assert model.compile_drift.lpips.mean < 0.1 * report.reference.against_other_seed.lpips.mean
    assert all(candidate.quantization_error.lpips.mean > 0 for candidate in report.candidates)
