import copy
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dqc
from dqc.checkpoint.source import Source
from dqc.generation.calls import Recording
from dqc.generation.generator import Generator
from dqc.loading.load_plan import LoadPlan
from dqc.planning.recipe import Setting
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.tune import levels, sensitivity
from dqc.tools.tune.patterns import short_overrides, with_overrides
from tests.support import pipelines
from tests.support.cli import TOY_FLAGS, dqc_command
from tests.support.forks import two_ranks
from tests.support.models import QUICK, flux, quantized, relative_error, run_flux, toy

# The model is stored in FP32, so the sizes must be those of FP32.
FLAGS = ("--steps", 2, "--seeds", 2, "--json")
PROBES = 8
WITH_FEW_PROBES = f"""
from dqc.cli.main import main
from dqc.tools.tune import sensitivity
sensitivity.CALLS = {PROBES}
main()
"""


@pytest.fixture(autouse=True)
def _few_probes(monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", PROBES)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A UNet in which one weight has an outlier that ruins its rows' scales."""
    pipe, folder = pipelines.unconditional(), tmp_path_factory.mktemp("planted")
    block = pipe.unet.up_blocks[1].resnets[1]
    with torch.no_grad():
        block.norm2.weight[0], block.norm2.bias[0], block.conv2.weight[:, 0] = 0, 0, 20
    pipe.save_pretrained(folder)
    return folder


@pytest.fixture
def recording():
    with Recording() as recording:
        yield recording


@pytest.mark.slow
def test_one_backward_pass_predicts_each_layers_own_effect(recording):
    dense, calls = flux(1, 1), []
    with dense.register_forward_pre_hook(lambda _, a, k: calls.append(recording.add(a, k)), with_kwargs=True):
        expected = run_flux(dense)
    dqc.quantize(twin := copy.deepcopy(dense), "fp8")
    for name, effect in sensitivity.measure("", copy.deepcopy(dense), twin, calls * 100, 0).items():
        dqc.quantize(alone := copy.deepcopy(dense), {"method": "fp8", "include": [name]})
        actual = float((run_flux(alone) - expected).square().sum() / expected.square().sum())
        assert effect == pytest.approx(actual, rel=0.6, abs=1e-11), name


@pytest.fixture(scope="module")
def toy_source():
    return Source.open(TOY_FLUX)


@settings(max_examples=8)
@given(st.randoms(use_true_random=False))
def test_short_patterns_mean_exactly_the_layers_that_were_raised(toy_source, random):
    base = dqc.Recipe.of({"method": "mxfp4", "ignore": "*.to_k"})
    plan, share = LoadPlan.of(toy_source, base).plan, random.random()
    raised = {
        r.full_name: Setting(method=random.choice(["fp8", "none"]))
        for r in plan
        if r.spec and random.random() < share / 2
    }
    after = LoadPlan.of(toy_source, with_overrides(base, short_overrides(plan, raised))).plan
    assert [row.method for row in after] == [raised.get(row.full_name, row).method for row in plan]
    whole = {row.full_name: Setting(method="fp8") for row in plan if row.name.endswith(".attn.to_v")}
    assert len(short_overrides(plan, whole)) == 2


@pytest.mark.slow
def test_it_finds_the_planted_layer_and_confirms_on_other_samples(planted, tmp_path, monkeypatch):
    generate, made = Generator.generate, []

    def interrupted_once(self, sample, *arguments, **keys):
        made.append(sample.seed)
        if len(made) == 12:
            raise KeyboardInterrupt
        return generate(self, sample, *arguments, **keys)

    monkeypatch.setattr(Generator, "generate", interrupted_once)
    out = tmp_path / "recipe.yaml"
    command = "tune", planted, "-m", "int8", "--min-psnr", 40, "-o", out, *FLAGS
    assert dqc_command(*command).exit_code == 130
    assert not out.exists()
    monkeypatch.delattr(sensitivity, "measure")  # The ranking was finished, so it is not made again.
    result = dqc_command(*command)
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["raised"][0]["name"] == "unet.up_blocks.1.resnets.1.conv2"
    assert found["base"]["psnr"]["mean"] < 40 <= found["confirmed"]["psnr"]["mean"]
    assert found["confirmed"]["weight_bytes"] < 1.1 * found["base"]["weight_bytes"]
    assert len({seed >> 24 for seed in made}) > 1
    assert min(made) >= 1 << 24
    assert dqc.Recipe.of(out) == dqc.Recipe.of(found["recipe"])
    assert (
        found["recipe"]["tuned_for"].items() >= {"steps": 2, "scheduler": "DDPMScheduler", "dtype": "float32"}.items()
    )
    assert dqc.plan_of(dqc.load(planted, out)).bytes == found["confirmed"]["weight_bytes"]
    assert "up_blocks.1.resnets.1.conv2" in (tmp_path / "recipe.report.html").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "recipe.report.html",
        "recipe.report.json",
        "recipe.yaml",
    ]
    assert "--force" in dqc_command(*command).stderr


@pytest.mark.slow
def test_a_budget_out_of_reach_is_status_1_with_the_closest_recipe(planted, tmp_path):
    result = dqc_command("tune", planted, "-m", "mxfp4", "--max-size", "1kB", "-o", tmp_path / "r.json", *FLAGS)
    assert result.exit_code == 1
    assert "even the base recipe" in json.loads(result.stdout)["failures"][0]
    assert dqc.Recipe.of(tmp_path / "r.json").with_keys(tuned_for=None) == dqc.Recipe.of("mxfp4")


@pytest.mark.slow
def test_within_a_size_the_trained_model_gains_and_fused_layers_stay_alike(with_lpips):
    limit = math.floor(1.15 * dqc.plan_of(dqc.load(TOY_FLUX, "mxfp4")).bytes)
    tuning = dqc.tune(TOY_FLUX, "mxfp4", TOY_PROMPTS, max_size=limit, fused=True, **QUICK)
    assert tuning.passed
    assert 0.98 * limit < tuning.confirmed.weight_bytes <= limit
    assert tuning.confirmed.lpips.mean < 0.8 * tuning.base.lpips.mean
    pipe = dqc.load(TOY_FLUX)
    pipe.transformer.fuse_qkv_projections()
    assert {"int8", "mxfp4"} <= {row.method for row in dqc.quantize(pipe, tuning.recipe)}


@pytest.mark.slow
def test_from_a_trellis_method_it_uses_every_width_and_quantizes_text_encoders(with_lpips, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 32)  # Demoting a layer on too few probes can cost more than it gains.
    base = {"method": "w4a8", "components": {"text_encoder": "none"}}
    limit = dqc.plan_of(toy(base)).bytes
    tuning = dqc.tune(TOY_FLUX, base, TOY_PROMPTS, seeds=2, max_size=limit, **QUICK)
    assert tuning.passed
    assert 0.995 * limit < tuning.confirmed.weight_bytes <= limit == tuning.base.weight_bytes
    assert tuning.confirmed.psnr.mean > tuning.base.psnr.mean + 1
    assert tuning.recipe.components["text_encoder"].method == "none"
    assert tuning.recipe.components["text_encoder_2"].method in ("w3a8", "w4a8", "w5a8", "w6a8", "int8")
    assert {"w3a8", "w4a8", "w5a8", "w6a8"} <= {
        row.method for row in LoadPlan.of(Source.open(TOY_FLUX), tuning.recipe).plan
    }
    assert sum(layer.added_bytes for layer in tuning.raised) == tuning.confirmed.weight_bytes - limit


def test_the_sensitivity_at_one_width_predicts_that_at_the_others():
    dense, x = torch.nn.Linear(1024, 64, bias=False), torch.randn(256, 1024)
    base = dqc.Recipe.of("w4a8")
    (row,) = dqc.quantize(torch.nn.Sequential(copy.deepcopy(dense)), base)

    def measured(setting):
        layer = quantized(copy.deepcopy(dense), dqc.Recipe(**(setting or base).model_dump(exclude_defaults=True)))
        return relative_error(layer(x), dense(x)) ** 2

    *options, unquantized = levels.options_for(row, base)
    assert (len(options), unquantized.terms) == (10, {})
    for setting, terms in options:
        predicted = sum(measured(probe) * factor for probe, factor in terms.items())
        assert predicted == pytest.approx(measured(setting), rel=0.3), setting


@pytest.mark.slow
def test_two_ranks_find_what_one_does(planted, tmp_path):
    flags = "tune", planted, "-m", "int8", "--min-psnr", 40, *FLAGS
    printed, _ = two_ranks("-c", WITH_FEW_PROBES, *flags, "-o", tmp_path / "two.yaml")
    two = json.loads(printed)
    assert two["environment"]["ranks"] == "2"
    assert two["recipe"] == json.loads(dqc_command(*flags, "-o", tmp_path / "one.yaml").stdout)["recipe"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-m", "int8", "-o", "r.yaml"), "no budget"),
        (("-m", "int8", "--min-psnr", 9, "-o", "r.txt"), ".yaml or .json"),
        (("-m", "none", "--min-psnr", 9, "-o", "r.yaml"), "nothing to tune"),
    ],
)
def test_mistakes_are_refused_before_generating(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Generator, "generate")
    result = dqc_command("tune", TOY_FLUX, *flags, *TOY_FLAGS)
    assert (result.exit_code, message in result.stderr) == (2, True)
