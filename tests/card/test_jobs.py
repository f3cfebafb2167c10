"""dqc's work on the simulated card gives what it gives on a CPU."""

import json
import logging
import re
import statistics
from collections import Counter

import pytest
import torch

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.tune import sensitivity
from tests.support.cli import ONE_STEP_FLAGS, TOY_FLAGS, dqc_command
from tests.support.loras import write_lora
from tests.support.models import CALIBRATION, EVERY_TECHNIQUE, QUICK, flux, paint, quantized, relative_error, toy
from tests.support.simulated_card import simulated_card

SMALL = 30 * 10**6


def stored(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def is_same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_the_main_job_runs_on_fast_backends_that_all_pass_their_check(card, tmp_path, caplog):
    made = dqc_command("quantize", TOY_FLUX, "-m", "fp8", "--device", "cuda", "-o", tmp_path / "fp8")
    flags = "--device", "cuda", *TOY_FLAGS, "--prompt", TOY_PROMPTS[0], "--seeds", 1, "--json"
    compared = dqc_command("compare", TOY_FLUX, tmp_path / "fp8", "int8", "nvfp4", *flags, "-o", tmp_path / "report")
    assert (made.exit_code, compared.exit_code) == (0, 0), made.output + compared.output
    assert "failed its check" not in made.output + compared.output + caplog.text
    assert "reference (emulated)" not in compared.stdout
    assert json.loads(compared.stdout)["environment"]["hardware"] == "Simulated card sm90"
    assert card.launches["_scaled_mm"]
    assert card.launches["_int_mm"]


@pytest.mark.parametrize("method", ["fp8", "int8", "mxfp4"])
def test_the_card_holds_the_cpus_codes_and_nothing_more_and_paints_its_picture(method):
    here = toy(method, dtype="float32")
    expected = paint(here)
    with simulated_card(memory=SMALL) as card:
        there = toy(method, dtype="float32", device="cuda")
        assert is_same(stored(there.transformer), stored(here.transformer))
        assert card.allocated < 1.2 * dqc.plan_of(there).bytes + 1.5e6  # The plan leaves out the VAE.
        card.syncs.clear()
        picture = paint(there)
        assert not [place for place in card.syncs if "diffusers/" not in place], "dqc made the host wait"
        assert relative_error(picture.cpu(), expected) < 0.03


@pytest.mark.parametrize("offload", ["model", "sequential", "group"])
def test_diffusers_offloading_frees_the_card_and_changes_no_pixel(card, offload):
    pipe = toy("int8", device="cuda")
    expected, resident = paint(pipe).cpu(), card.allocated
    pipe.to("cpu")
    {
        "model": pipe.enable_model_cpu_offload,
        "sequential": pipe.enable_sequential_cpu_offload,
        "group": lambda: pipe.enable_group_offload("cuda", offload_type="leaf_level", use_stream=True),
    }[offload]()
    assert torch.equal(paint(pipe).cpu(), expected)
    assert card.allocated < resident / 4


def test_a_lora_merges_as_on_a_cpu_and_runs_as_an_adapter(tmp_path):
    lora = write_lora(tmp_path, 1, strength=0.2)
    merged = toy("fp8", lora=lora)
    with simulated_card(memory=SMALL):
        assert is_same(stored(toy("fp8", lora=lora, device="cuda").transformer), stored(merged.transformer))
        adapted = toy("fp8", device="cuda")
        plain = paint(adapted).cpu()
        adapted.load_lora_weights(lora)
        assert relative_error(paint(adapted).cpu(), paint(merged)) < relative_error(plain, paint(merged)) / 2


def test_calibration_with_every_technique_lowers_the_error(card):
    base = {"method": "mxfp4", "include": ["*blocks.0.attn.to_v", "*blocks.0.proj_mlp"]}
    expected = paint(toy(device="cuda"))
    fitted = toy(base | EVERY_TECHNIQUE | {"calibration": CALIBRATION | {"steps": 1}}, device="cuda")
    assert any(row.spec.gptq for row in dqc.plan_of(fitted) if row.spec)
    assert relative_error(paint(fitted), expected) < relative_error(paint(toy(base, device="cuda")), expected)


@pytest.mark.slow
def test_tune_ranks_the_layers_on_the_card_as_on_a_cpu(monkeypatch):
    measure = sensitivity.measure

    def tune(device):
        ranking = Counter()

        def recorded(*arguments):
            ranking.update(sensitivities := measure(*arguments))
            return sensitivities

        monkeypatch.setattr(sensitivity, "measure", recorded)
        recipe = {"method": "fp8", "include": ["single_transformer_blocks.[01].*"]}
        options = {"min_psnr": 20, "seeds": 1, "dtype": "float32", "device": device}
        return dqc.tune(TOY_FLUX, recipe, TOY_PROMPTS[:2], **options, **QUICK), dict(ranking)

    monkeypatch.setattr(sensitivity, "CALLS", 2)
    _, on_cpu = tune("cpu")
    with simulated_card(memory=SMALL):
        tuning, on_card = tune("cuda")
    assert tuning.passed
    assert tuning.environment["hardware"] == "Simulated card sm90"
    assert max(on_cpu.values()) > 10 * min(on_cpu.values()) > 0, "the layers differ, so their order means something"
    assert on_card == pytest.approx(on_cpu, rel=0.01, abs=0)


def main_job(device, folder):
    """The report, and all that was printed."""
    made = dqc_command("quantize", TOY_FLUX, "-m", "fp8", "--device", device, "-o", folder / "fp8")
    flags = "--device", device, *ONE_STEP_FLAGS, "--prompt", TOY_PROMPTS[0], "--seeds", 1, "--json"
    compared = dqc_command("compare", TOY_FLUX, folder / "fp8", "int8", *flags, "-o", folder / "report")
    assert (made.exit_code, compared.exit_code) == (0, 0), made.output + compared.output
    return json.loads(compared.stdout), made.output + compared.output


def mean_layer_error(candidate):
    """A single layer's is noisy, since it comes from a few tokens of the candidate's own run."""
    return statistics.mean(layer["relative_l2"] for layer in candidate["layers"])


@pytest.fixture(scope="module")
def report_on_a_cpu(tmp_path_factory):
    return main_job("cpu", tmp_path_factory.mktemp("cpu"))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "matmuls"),
    [((8, 9), {"_scaled_matmul"}), ((9, 0), {"_scaled_matmul", "_persistent_matmul", "_overlapped_matmul"})],
    ids=["sm89", "sm90"],
)
def test_the_main_job_gives_the_cpus_scores_with_tritons_machine_code(
    report_on_a_cpu, capability, matmuls, tmp_path, monkeypatch, caplog
):
    pytest.importorskip("triton")
    monkeypatch.setenv("DQC_CACHE", str(tmp_path / "cache"))
    with simulated_card(capability, memory=SMALL, triton=True) as card:
        report, output = main_job("cuda", tmp_path)
    assert not re.search("failed its check|left out", output + caplog.text)
    assert {"_quantize", *matmuls} <= set(card.launches)
    for candidate, expected in zip(report["candidates"], report_on_a_cpu["candidates"], strict=True):
        assert all(kernel.startswith("triton") for kernel in candidate["eager"]["kernels"])
        # The backends round their BF16 outputs at other places, and each such difference changes later codes.
        assert candidate["psnr"]["mean"] == pytest.approx(expected["psnr"]["mean"], abs=1)
        assert 1 - candidate["ssim"]["mean"] == pytest.approx(1 - expected["ssim"]["mean"], rel=0.2)
        assert mean_layer_error(candidate) == pytest.approx(mean_layer_error(expected), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_tritons_kernels_are_chosen_and_given_only_the_cards_tensors(method, caplog):
    pytest.importorskip("triton")
    dense, x = flux().x_embedder.half(), torch.randn(9, 16).half()
    expected = dense(x)
    with simulated_card((8, 9), memory=3 * 10**5, triton=True) as card, caplog.at_level(logging.WARNING):
        layer = quantized(dense.cuda(), method)
        card.launches.clear()
        assert relative_error(layer(x.cuda()).cpu(), expected) < 0.25
        assert layer.backend.startswith("triton")
        assert card.launches
    assert "failed its check" not in caplog.text
