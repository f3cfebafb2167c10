"""A speed-up is one class and one line of a list."""

import json
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch

import dqc
from dqc.generation.generator import Generator
from dqc.speedups import SPEEDUPS
from dqc.speedups.base import Speedup
from tests.support import pipelines
from tests.support.cli import dqc_command


class CoarseInput(Speedup):
    """A made-up technique: round the denoiser's input to so many bits."""

    key = "coarse_input"

    def parse(self, given):
        if given not in ("none", *range(1, 17)):
            raise dqc.DqcError(f"coarse_input cannot be {given!r}. Write 1 to 16.")
        return None if given == "none" else given

    def apply(self, model, state):
        def coarsen(model, args):
            bits = model.input_bits
            return ((args[0] * 2**bits).round() / 2**bits, *args[1:]) if bits else args

        if not hasattr(model, "input_bits"):
            model.register_forward_pre_hook(coarsen)
        model.input_bits = state

    def state_of(self, model):
        return getattr(model, "input_bits", None)

    def trials(self, steps, scheduler, arguments):
        return 1, 10

    def label(self, setting):
        return f"{setting}-bit input"


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(SPEEDUPS, CoarseInput.key, CoarseInput())


@pytest.fixture
def model(tmp_path):
    pipe = pipelines.unconditional()
    pipe.scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction")
    pipe.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def draw(pipe):
    return torch.from_numpy(pipe(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images)


def test_it_is_read_planned_saved_and_reloaded(model, tmp_path):
    (tmp_path / "recipe.yaml").write_text("method: int8\nCoarse-Input: 3\n")
    recipe = dqc.Recipe.of(tmp_path / "recipe.yaml")
    assert (recipe.coarse_input, recipe.label) == (3, "int8 + 3-bit input")
    with pytest.raises(dqc.DqcError, match="Write 1 to 16"):
        recipe.with_keys(coarse_input=99)

    written = dqc_command("quantize", model, "--recipe", tmp_path / "recipe.yaml", "-o", tmp_path / "written", "--json")
    assert json.loads(written.stdout)["coarse_input"] == {"unet": 3}
    plan = dqc.quantize(live := dqc.load(model), recipe)
    assert "unet runs with coarse input: 3." in plan.notes
    dqc.save(live, tmp_path / "saved")
    plain = draw(dqc.load(model, "int8"))
    assert not torch.equal(draw(live), plain)
    for folder in ("written", "saved"):
        assert torch.equal(draw(dqc.load(tmp_path / folder)), draw(live))
    assert torch.equal(draw(dqc.load(tmp_path / "saved", {"method": "none", "coarse_input": "none"})), plain)


def test_tune_takes_the_fastest_setting_that_meets_the_budget(model, tmp_path, monkeypatch):
    generate = Generator.generate

    def on_a_made_up_clock(self, *arguments, **keys):
        bits = getattr(self.pipe.unet, "input_bits", None) or 16
        return replace(generate(self, *arguments, **keys), seconds=bits / 16)

    monkeypatch.setattr(Generator, "generate", on_a_made_up_clock)
    fixed = {"attention": "none", "step_cache": "none", "steps": 2, "seeds": 2, "dtype": "float32"}
    tuning = dqc.tune(model, "none", goal="speed", min_psnr=45, out=tmp_path / "fast.yaml", **fixed)
    assert dqc.Recipe.of(tmp_path / "fast.yaml").coarse_input == 10
    assert [(stage.cause, stage.seconds) for stage in tuning.speed.stages] == [("coarse_input", 10 / 16)]
    assert [point.name for point in tuning.speed.tried if point.failures] == ["1-bit input"]
    assert "coarse input: 10" in (tmp_path / "fast.report.html").read_text()


def test_few_files_outside_the_speedups_name_one():
    source = Path(dqc.__file__).parent
    others = (file for file in source.rglob("*.py") if source / "speedups" not in file.parents)
    assert len([file for file in others if "step_cache" in file.read_text()]) <= 6
