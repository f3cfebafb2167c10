"""On a card half the size of the BF16 denoiser, every job gives what it gives with room to spare."""

import json

import pytest
import torch

import dqc
from dqc.errors import RunError
from dqc.generation.calls import Recording
from dqc.generation.offload import Offload, offload_model, run_with_offload
from dqc.models.components import Kind
from dqc.models.inventory import weight_bytes
from dqc.plan import ComponentSize, Plan
from dqc.planning import convert
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.tune import sensitivity
from tests.support.cli import ONE_STEP_FLAGS, TOY_FLAGS, dqc_command
from tests.support.models import EVERY_TECHNIQUE, flux, run_flux, toy
from tests.support.simulated_card import simulated_card

SMALL = {"steps": 1, "arguments": {"height": 32, "width": 32, "max_sequence_length": 16}}
SOME_LAYERS = ["*blocks.0.attn.to_v", "*blocks.3.proj_out"]
CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def half():
    return weight_bytes(toy(dtype="bfloat16").transformer) // 2


def on_both_cards(half, job):
    results = []
    for memory in (half, 10 * half):
        with simulated_card(memory=memory):
            results.append(job(memory))
    return results


@pytest.mark.slow
def test_compare_scores_the_same_and_marks_the_speeds(half, with_lpips, tmp_path, monkeypatch):
    def compare(memory):
        monkeypatch.setenv("DQC_CACHE", str(tmp_path / f"cache-{memory}"))
        flags = "--device", "cuda", *ONE_STEP_FLAGS, "--prompt", TOY_PROMPTS[0], "-o", tmp_path / str(memory)
        result = dqc_command("compare", TOY_FLUX, "int8", *flags)
        assert result.exit_code == 0, result.output
        return result.stdout, json.loads((tmp_path / str(memory) / "report.json").read_text())["candidates"][0]

    (marked, tight), (plain, roomy) = on_both_cards(half, compare)
    assert all(tight[key] and tight[key] == roomy[key] for key in ("lpips", "ssim", "psnr", "layers"))
    assert tight["eager"]["kernels"] == roomy["eager"]["kernels"]
    assert (tight["eager"]["offload"], roomy["eager"].get("offload", "none")) == ("block", "none")
    assert ("(offloaded)" in marked, "(offloaded)" in plain) == (True, False)


@pytest.mark.slow
def test_a_live_pipeline_that_is_offloaded_by_block_is_refused_for_that(card):
    pipe = dqc.load(TOY_FLUX, device="cuda", offload="block")
    with pytest.raises(dqc.DqcError, match="offloaded by block"):
        dqc.compare(pipe, "int8", TOY_PROMPTS[:1], **SMALL)


@pytest.mark.slow
def test_a_time_that_was_taken_under_offload_is_not_reused_without_it(card, tmp_path, monkeypatch):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    recipe = {"method": "fp8", "include": SOME_LAYERS}
    for offload in ("model", "none"):
        report = dqc.compare(TOY_FLUX, [recipe], TOY_PROMPTS[:1], device="cuda", offload=offload, **SMALL)
        assert report.reference.eager.offload == offload


@pytest.mark.slow
def test_tune_ranks_and_scores_the_same(half, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 1)

    def tune(memory):
        recipe = {"method": "fp8", "include": SOME_LAYERS}
        return dqc.tune(TOY_FLUX, recipe, TOY_PROMPTS[:2], max_size="1GB", device="cuda", **SMALL)

    tight, roomy = on_both_cards(half, tune)
    assert tight.raised
    assert (tight.raised, tight.recipe, tight.confirmed.psnr) == (roomy.raised, roomy.recipe, roomy.confirmed.psnr)


def test_a_backward_pass_through_whole_offloaded_blocks_holds_only_a_few(card):
    def rank(by_block):
        dense, twin = flux(2, 10), flux(2, 10)
        dqc.quantize(twin, {"method": "int8", "include": SOME_LAYERS})
        convert.choose_backends(twin, (), CUDA)
        for model, whole_blocks in ((dense, True), (twin, False)):
            offload_model(model, CUDA, whole_blocks) if by_block else model.to(CUDA)
        with Recording() as recording:
            keywords = {}
            with (plain := flux(1, 1)).register_forward_pre_hook(lambda m, a, k: keywords.update(k), with_kwargs=True):
                run_flux(plain, image=4, text=2)
            call = recording.add((), {key: v.to(CUDA) if torch.is_tensor(v) else v for key, v in keywords.items()})
            card.reset_peak()
            return sensitivity.measure("", dense, twin, [call], 0), card.peak / weight_bytes(dense)

    (offloaded, share), (resident, _) = rank(True), rank(False)
    assert offloaded == resident
    assert all(offloaded.values())
    assert share < 0.5, share


def test_calibration_writes_the_same_checkpoint(half, tmp_path, monkeypatch):
    recipe = {"method": "mxfp4", "include": SOME_LAYERS, "calibration": {"prompts": TOY_PROMPTS[:2], **SMALL}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe | EVERY_TECHNIQUE))

    def quantize(memory):
        monkeypatch.setenv("DQC_CACHE", str(tmp_path / f"cache-{memory}"))
        out = tmp_path / str(memory)
        result = dqc_command("quantize", TOY_FLUX, "--recipe", tmp_path / "recipe.json", "--device", "cuda", "-o", out)
        assert result.exit_code == 0, result.output
        return result.stderr, (out / "transformer/diffusion_pytorch_model.safetensors").read_bytes()

    (warning, tight), (silence, roomy) = on_both_cards(half, quantize)
    assert tight == roomy
    assert ("on the CPU" in warning, "on the CPU" in silence) == (True, False)


@pytest.mark.parametrize(("offload", "cure"), [("none", "--offload model"), ("model", "--offload block")])
def test_running_out_of_memory_names_the_cure(half, offload, cure, tmp_path):
    with simulated_card(memory=half):
        result = dqc_command("compare", TOY_FLUX, "int8", *TOY_FLAGS, "--offload", offload, "-o", tmp_path / "report")
    assert (result.exit_code, cure in result.stderr) == (3, True), result.output


@pytest.mark.parametrize(("memory", "tried"), [(1000, "none model block"), (800, "model block"), (600, "block")])
def test_auto_starts_from_the_free_memory_and_offloads_more_each_time_it_runs_out(memory, tried):
    plan, modes = Plan((), (ComponentSize("a", 500, 500, Kind.DENOISER), ComponentSize("b", 200, 200, Kind.OTHER))), []

    def work(mode):
        modes.append(mode)
        assert card.allocated == 0
        kept = torch.empty(1, device=CUDA)
        return kept.expand(1000) + 1

    with simulated_card(memory=memory) as card, pytest.raises(RunError, match="offloaded already"):
        run_with_offload(Offload.AUTO, CUDA, plan, work)
    assert modes == tried.split()


def test_kept_blocks_are_given_up_if_the_card_runs_out(card):
    def work(mode):
        return torch.empty(card.memory + 1, dtype=torch.uint8, device=CUDA) if mode.kept_bytes else mode

    assert run_with_offload(Offload.parse("block:1GB"), CUDA, Plan((), ()), work) == "block"


@pytest.mark.parametrize(
    ("offload", "message"), [("block", "the device is the CPU"), ("blocks", "Did you mean 'block'")]
)
def test_an_offload_that_cannot_be_meant_is_refused(offload, message):
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(TOY_FLUX, offload=offload)
