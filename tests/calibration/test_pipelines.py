import gc
from statistics import fmean, median

import pytest
import torch

import dqc
from dqc.calibration import run as calibration_run
from dqc.calibration.fitting import Observation
from dqc.generation.generator import Generator
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from tests.support.loras import write_lora
from tests.support.models import CALIBRATION, EVERY_TECHNIQUE, paint, relative_error, toy

SOME = {"method": "nvfp4", "include": ["single_transformer_blocks.[23].*"]}
RECIPE = SOME | EVERY_TECHNIQUE | {"static_activations": True, "calibration": CALIBRATION}
UNSEEN = "a cyan dotted triangle at the bottom right on night"


def denoiser_errors(*pipes):
    """On the unquantized model's own calls. A whole picture's error depends too much on where its first step leads."""
    dense, calls = toy(), []
    with dense.transformer.register_forward_hook(
        lambda m, a, keys, out: calls.append((keys, out[0])), with_kwargs=True
    ):
        paint(dense, [UNSEEN, *TOY_PROMPTS[4:]], steps=3)
    return [fmean(relative_error(pipe.transformer(**keys)[0], out) for keys, out in calls) for pipe in pipes]


def picture_errors(*pipes):
    """The median of several pictures, for that reason."""
    prompts = [UNSEEN, *TOY_PROMPTS[4:]] * 2
    dense = paint(toy(), prompts)
    return [median(map(relative_error, paint(pipe, prompts), dense)) for pipe in pipes]


@pytest.mark.slow
def test_every_technique_survives_files_lora_and_compile(tmp_path):
    live = toy()
    scheduler, plan = live.scheduler, dqc.quantize(live, RECIPE)
    assert live.scheduler is scheduler
    assert all(any(word in row.label for row in plan) for word in ("smoothed", "rank-8", "gptq", "static"))
    calibrated, plain = denoiser_errors(live, toy(SOME))
    assert calibrated < 0.9 * plain
    calibrated, plain = picture_errors(live, toy(SOME))
    assert calibrated < plain
    assert calibrated < 0.04

    expected = paint(live, UNSEEN)
    dqc.save(live, tmp_path / "saved")
    assert quantize_files(TOY_FLUX, dqc.Recipe.of(RECIPE), tmp_path / "streamed").bytes == plan.bytes
    for pipe in (toy(RECIPE), dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "streamed")):
        assert torch.equal(paint(pipe, UNSEEN), expected)
    pipe.load_lora_weights(write_lora(tmp_path, 1))
    assert not torch.equal(adapted := paint(pipe, UNSEEN), expected)
    dqc.compile_blocks(pipe, backend="eager", fullgraph=True)
    assert torch.equal(paint(pipe, UNSEEN), adapted)


def test_it_works_a_few_layers_at_a_time_and_resumes(tmp_path, monkeypatch):
    recipe = {"method": "mxfp4", "gptq": True, "include": ["single_transformer_blocks.0.*"], "calibration": CALIBRATION}
    expected, fit_layer, held = paint(toy(recipe)), calibration_run.fit_layer, []

    def counting(*arguments):
        held.append(sum(type(thing) is Observation for thing in gc.get_objects()))
        if len(held) == 3:
            raise KeyboardInterrupt
        return fit_layer(*arguments)

    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(calibration_run, "GROUP_BYTES", 1)
    monkeypatch.setattr(calibration_run, "fit_layer", counting)
    with pytest.raises(KeyboardInterrupt):
        toy(recipe)
    gc.collect()
    assert torch.equal(paint(toy(recipe)), expected)
    assert held == [1] * 7  # Six layers, one of them twice.
    monkeypatch.delattr(Generator, "generate")
    assert torch.equal(paint(toy(recipe)), expected)


def test_an_observation_does_not_grow():
    seen, sizes = Observation(torch.nn.Linear(32, 8)), set()
    for _ in range(5):
        seen.add(torch.randn(3000, 32), is_held_out=False)
        sizes.add((seen.fitting.rows.shape, seen.hessian.shape))
    assert len(sizes) == 1


def test_a_dry_run_and_a_lone_model_generate_nothing(flux_folder, monkeypatch):
    monkeypatch.delattr(Generator, "generate")
    assert "Calibration keeps" in quantize_files(TOY_FLUX, dqc.Recipe.of(RECIPE), None).notes[-1]
    with pytest.raises(dqc.DqcError, match="Name the whole pipeline"):
        dqc.load(flux_folder, {"method": "mxfp4", "gptq": True})
