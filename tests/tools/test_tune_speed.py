"""Tuning for speed. The pictures are real; the clock is a model of a device, so that no test depends on timing."""

import json
import math
from dataclasses import replace

import diffusers
import pytest
import torch

import dqc
from dqc.generation.generator import Generator
from dqc.speedups import SPEEDUPS, states_of
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.tune import retiming, sensitivity, speed_options
from dqc.tools.tune.schedule_trials import ScheduleTrials
from tests.support import pipelines
from tests.support.cli import dqc_command
from tests.support.forks import two_ranks
from tests.support.sparse import reference_always_wins

SAMPLING = {"seeds": 2, "steps": 8, "dtype": "float32"}
FLAGS = "--goal", "speed", "--json", *(f"--{name}={value}" for name, value in SAMPLING.items())
WEIGHTS_ALONE = SAMPLING | {"goal": "speed", "attention": "none", "step_cache": "none", "steps": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A UNet that changes little from step to step, with an outlier that ruins the scales of one layer."""
    pipe, folder = pipelines.unconditional(), tmp_path_factory.mktemp("unet")
    pipe.scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction")
    block = pipe.unet.up_blocks[1].resnets[1]
    with torch.no_grad():
        block.norm2.weight[0], block.norm2.bias[0], block.conv2.weight[:, 0] = 0, 0, 20
        pipe.unet.time_embedding.linear_1.weight.zero_()
    pipe.save_pretrained(folder)
    return folder


@pytest.fixture
def device(monkeypatch):
    """What a computed step costs with all the weights quantized, and with quantized attention; and a log of calls."""
    costs, generate = {"weights": 2.0, "attention": 2.0, "steps": []}, Generator.generate
    monkeypatch.setattr(sensitivity, "CALLS", 3)
    monkeypatch.setattr(speed_options, "native_methods", lambda device: ["int8"])

    def compile_blocks(pipe, **unused):
        pipe.unet.is_compiled = True
        return dqc.CompileStats(0)

    def timed(self, sample, *arguments, **keys):
        unet, calls = self.pipe.unet, []
        with unet.conv_in.register_forward_pre_hook(lambda *unused: calls.append(1)):
            result = generate(self, sample, *arguments, **keys)
        quantized = sum(hasattr(layer, "spec") for layer in unet.modules()) / 30
        cost = costs["weights"] ** min(quantized, 1) * costs["attention"] ** ("attention" in states_of(unet))
        cost *= 0.9 if hasattr(unet, "is_compiled") else 1
        costs["steps"].append(len(calls))
        return replace(result, seconds=0.5 + len(calls) * cost)

    monkeypatch.setattr(Generator, "generate", timed)
    monkeypatch.setattr("dqc.api.compile_blocks", compile_blocks)
    return costs


def test_it_keeps_only_the_step_cache_where_quantizing_is_slower_and_resumes(model, device, tmp_path, monkeypatch):
    timed, out = Generator.generate, tmp_path / "fast.yaml"

    def interrupted_once(*arguments, **keys):
        if len(device["steps"]) == 6 and not device.get("stopped"):
            device["stopped"] = True
            raise KeyboardInterrupt
        return timed(*arguments, **keys)

    monkeypatch.setattr(Generator, "generate", interrupted_once)
    command = "tune", model, "-m", "int8", "--min-psnr", 30, "-o", out, *FLAGS
    assert dqc_command(*command).exit_code == 130
    result = dqc_command(*command)
    assert result.exit_code == 0, result.stderr
    assert device["steps"].count(8) == 2 + 2  # The reference: once for each sample of the search and the confirmation.

    found, recipe = json.loads(result.stdout), dqc.Recipe.of(out)
    speed, calls = found["speed"], SPEEDUPS["step_cache"].computed_steps(recipe.step_cache, 8)
    assert (recipe.method, recipe.attention, found["confirmed"]["psnr"]["mean"] >= 30) == ("none", "none", True)
    assert speed["speedup"] == pytest.approx(8.5 / (0.5 + calls))
    assert set(speed["slower"]) == {"int8", "int8 attention", "fp8 attention", "W8A8 convolutions"}
    assert speed["fewer_steps"]["computed_steps"] == calls
    assert calls - 1 in [point["computed_steps"] for point in speed["tried"]] + [1]
    page = (tmp_path / "fast.report.html").read_text()
    assert f"at PSNR {found['confirmed']['psnr']['mean']:.1f}" in page
    assert ("Quality against speed" in page, page.count('alt="difference"'), str(model) in page) == (True, 2, False)
    assert dqc.Tuning.load(tmp_path / "fast.report.json").recipe == recipe


@pytest.mark.slow
def test_a_machine_that_speeds_up_meanwhile_does_not_flatter_short_samples(model, device, monkeypatch):
    timed = Generator.generate

    def ever_faster(*arguments, **keys):
        result = timed(*arguments, **keys)
        return replace(result, seconds=result.seconds / 100 * max(2 - len(device["steps"]) / 20, 1))

    monkeypatch.setattr(Generator, "generate", ever_faster)
    monkeypatch.setattr(retiming, "ROUNDS", 5)
    speed = dqc.tune(model, "none", goal="speed", attention="none", step_cache=0.5, min_psnr=10, **SAMPLING).speed
    assert speed.speedup == pytest.approx(8.5 / 4.5)


@pytest.mark.slow
def test_a_method_that_only_met_a_quicker_moment_is_dropped(model, device, monkeypatch):
    device.update(weights=1.0)
    timed, quantized_calls = Generator.generate, []

    def lucky_at_first(self, *arguments, **keys):
        result = timed(self, *arguments, **keys)
        if is_quantized := any(hasattr(layer, "spec") for layer in self.pipe.unet.modules()):
            quantized_calls.append(1)
        is_lucky = is_quantized and len(quantized_calls) <= 3
        return replace(result, seconds=result.seconds / (125 if is_lucky else 100))

    monkeypatch.setattr(Generator, "generate", lucky_at_first)
    monkeypatch.setattr(retiming, "ROUNDS", 1)
    tuning = dqc.tune(model, "int8", min_psnr=10, **WEIGHTS_ALONE)
    assert tuning.speed.slower["int8"] == pytest.approx(1)
    assert tuning.recipe.method == "none"


@pytest.mark.slow
def test_it_combines_what_is_faster_on_a_live_pipeline_and_splits_the_gain(model, device):
    device.update(weights=0.5, attention=0.8)
    tuning = dqc.tune(pipe := dqc.load(model), goal="speed", min_psnr=10, compile=True, **SAMPLING)
    speed = tuning.speed
    assert (tuning.passed, tuning.recipe.method, tuning.recipe.attention) == (True, "int8", "int8")
    assert [stage.cause for stage in speed.stages] == ["compiling", "step_cache", "attention", "weights"]
    work = [8, *(speed.result.computed_steps * cost for cost in (1, 0.8, 0.4))]
    assert [stage.seconds for stage in speed.stages] == pytest.approx([0.5 + 0.9 * own for own in work])
    assert speed.result.psnr == tuning.confirmed.psnr
    assert not states_of(pipe.unet)


@pytest.mark.slow
def test_a_fast_method_that_misses_the_budget_gets_its_worst_layers_promoted(model, device):
    device.update(weights=0.2)
    tuning = dqc.tune(model, "int8", min_psnr=35, **WEIGHTS_ALONE)
    assert (tuning.passed, tuning.recipe.method, tuning.recipe.step_cache) == (True, "int8", None)
    assert tuning.raised[0].name == "unet.up_blocks.1.resnets.1.conv2"
    assert tuning.speed.speedup > 1.2


@pytest.mark.slow
def test_a_size_limit_keeps_a_slower_method_and_says_so(model, device):
    limit = math.floor(0.8 * dqc.plan_of(dqc.load(model)).bytes)
    tuning = dqc.tune(model, min_psnr=10, max_size=limit, **WEIGHTS_ALONE)
    assert (tuning.passed, tuning.recipe.method, tuning.confirmed.weight_bytes <= limit) == (True, "int8", True)
    assert "slower than the reference" in " ".join(tuning.notes)


@pytest.mark.slow
def test_a_searched_schedule_replaces_the_even_one_within_its_budget(model, device, monkeypatch, tmp_path):
    """The made-up error is that of the even schedule, but for a shape that is two moves away from it."""
    score, best, calls_before = Scorer.score, ScheduleTrials.best, []

    def favouring(self, name, expected, actual):
        setting = device["setting"]
        count = SPEEDUPS["step_cache"].computed_steps(setting, 12) if setting else 12
        gain = isinstance(setting, dict) and (setting["steps"][-1] < 10) + ("slope" in setting)
        return score(self, name, expected, actual).model_copy(update={"psnr": 10.0 * count + 6 * gain})

    def counted(self):
        calls_before.append(sum(device["steps"]))
        found = best(self)
        assert sum(device["steps"]) - calls_before[0] == self.spent
        assert 0 < self.spent + 2 * self.calls <= 12 * 12
        return found

    def noting_the_setting(self, *arguments, **keys):
        device["setting"] = states_of(self.pipe.unet).get("step_cache")
        return generate(self, *arguments, **keys)

    generate = Generator.generate
    monkeypatch.setattr(Generator, "generate", noting_the_setting)
    monkeypatch.setattr(Scorer, "score", favouring)
    monkeypatch.setattr(ScheduleTrials, "best", counted)
    keys = SAMPLING | {"steps": 12, "goal": "speed", "attention": "none", "min_psnr": 49, "out": tmp_path / "r.yaml"}
    tuning = dqc.tune(model, "none", **keys)
    found = dqc.Recipe.of(tmp_path / "r.yaml").step_cache
    assert tuning.passed
    assert (len(found["steps"]), found["of"], "slope" in found) == (4, 12, True)
    assert "5 computed steps met the budget" in " ".join(tuning.notes)
    assert {point.name for point in tuning.speed.tried} == {"unquantized", "unquantized, searched steps"}


@pytest.mark.slow
def test_it_weighs_sparse_attention_and_splits_the_gain_and_the_error(monkeypatch, tmp_path):
    """Here the toy's 400 tokens count as long, and a step costs its share of attention's work."""
    for module in ("backends.attention.sparse", "speedups.sparse_calls", "speedups.sparse_attention"):
        monkeypatch.setattr(f"dqc.{module}.LEAST_TOKENS", 100)
    sparse_calls, generate = reference_always_wins(monkeypatch), Generator.generate

    def timed(self, *arguments, **keys):
        states = states_of(self.pipe.transformer)
        steps = 3 if "step_cache" in states else 4
        sparse = states.get("sparse_attention", {"share": 1, "exact_steps": 0})
        work = sparse["exact_steps"] + sparse["share"] * (steps - sparse["exact_steps"])
        return replace(generate(self, *arguments, **keys), seconds=100 * work)

    monkeypatch.setattr(Generator, "generate", timed)
    arguments, out = TOY_ARGUMENTS | {"height": 160, "width": 160}, tmp_path / "r.yaml"
    keys = {"attention": "none", "step_cache": 0.75, "steps": 4, "dtype": "float32", "arguments": arguments}
    tuning = dqc.tune(TOY_FLUX, "none", TOY_PROMPTS[:2], goal="speed", min_psnr=10, out=out, **keys)
    assert tuning.passed
    assert sparse_calls
    assert dqc.Recipe.of(out).sparse_attention == 0.25

    cached, both = tuning.speed.stages
    assert (cached.cause, both.cause) == ("step_cache", "sparse_attention")
    assert (tuning.speed.reference.seconds, cached.seconds, both.seconds) == (400, 300, 75)
    assert cached.psnr.mean > both.psnr.mean == tuning.confirmed.psnr.mean
    page = (tmp_path / "r.report.html").read_text()
    assert "sparse attention: 0.25" in page
    assert "4.00×" in page


def test_a_scheduler_that_adds_noise_gets_no_step_cache(model):
    keys = {"goal": "speed", "attention": "none", "steps": 3, "seeds": 2, "scheduler": "DDPMScheduler"}
    tuning = dqc.tune(model, "none", min_psnr=30, **keys)
    assert (tuning.passed, tuning.recipe.step_cache, tuning.speed.speedup) == (True, None, 1)
    assert "adds new noise" in " ".join(tuning.notes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--min-psnr", 30, "--max-size", "1kB", "-m", "int8"), "Nothing fits in 1"),
        (("--max-size", "1GB"), "no budget"),
        (("--min-psnr", 30, "--goal", "sped"), "Did you mean 'speed'"),
        (("--min-psnr", 30, "--goal", "size"), "starts from a method"),
    ],
)
def test_mistakes_are_refused_before_generating(model, flags, message, tmp_path, monkeypatch):
    monkeypatch.delattr(Generator, "generate")
    goal = () if "--goal" in flags else ("--goal", "speed")
    result = dqc_command("tune", model, *goal, *flags, "-o", tmp_path / "r.yaml")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="It needs two devices.")
def test_two_ranks_share_the_work_and_agree(model, tmp_path):
    flags = "tune", model, "-m", "none", "--attention", "none", "--min-psnr", 30, *FLAGS, "-o", tmp_path / "r.yaml"
    printed, _ = two_ranks("-m", "dqc", *flags)
    found = json.loads(printed)
    assert (found["environment"]["ranks"], found["confirmed"]["samples"]) == ("2", 2)
    assert (tmp_path / "r.report.html").read_text().count('alt="difference"') == 2
