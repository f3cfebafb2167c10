"""A tuned recipe says when it is used otherwise than it was confirmed."""

import hashlib
from pathlib import Path

import diffusers
import pytest

import dqc
from dqc.errors import warn_once
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.tune import search, sensitivity
from tests.support.loras import write_lora
from tests.support.models import QUICK, paint, toy

pytestmark = pytest.mark.usefixtures("without_lpips")
TUNED_FOR = {"steps": 2, "height": 64, "width": 64, "dtype": "bfloat16"}
RECIPE = {"method": "int8", "include": ["transformer_blocks.0.attn.to_q"], "tuned_for": TUNED_FOR}


@pytest.fixture
def said(caplog):
    def take():
        messages = [message.partition(", so its")[0] for message in caplog.messages if "was tuned for" in message]
        caplog.clear()
        warn_once.cache_clear()
        return [message.removeprefix("The recipe was tuned for ") for message in messages]

    return take


@pytest.mark.parametrize("way", ["recipe", "checkpoint", "in place"])
def test_a_call_with_other_steps_says_so(way, said, tmp_path):
    if way == "checkpoint":
        quantize_files(TOY_FLUX, dqc.Recipe.of(RECIPE), tmp_path / "out")
        pipe = dqc.load(tmp_path / "out")
    elif way == "in place":
        dqc.quantize(pipe := toy(), {"method": "none", "step_cache": 0.5, "tuned_for": TUNED_FOR})
    else:
        pipe = toy(RECIPE)
    paint(pipe, steps=2)
    assert said() == []
    paint(pipe, steps=1)
    assert said() == ["steps 2, not 1"]


def test_other_weights_say_so_as_they_are_loaded_or_written(said, tmp_path):
    lora = write_lora(tmp_path, 1)
    toy(RECIPE, lora=lora)
    (message,) = said()
    assert message.startswith(f"no LoRA, not the LoRA {Path(lora).name}")
    quantize_files(TOY_FLUX, dqc.Recipe.of(RECIPE), None, dtype="float32")
    assert said() == ["dtype bfloat16, not float32"]


@pytest.mark.slow
def test_tune_records_its_sampling_and_loras_and_compare_names_each_departure(said, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 1)
    monkeypatch.setattr(search, "MOST_RECIPES", 1)
    lora, scheduler = Path(write_lora(tmp_path, 1)), "FlowMatchEulerDiscreteScheduler:shift=4"
    options = {"lora": f"{lora}:0.5", "scheduler": scheduler, **QUICK}
    dqc.tune(TOY_FLUX, RECIPE, TOY_PROMPTS[:2], min_psnr=20, out=tmp_path / "tuned.yaml", **options)
    recipe = dqc.Recipe.of(tmp_path / "tuned.yaml")
    record = {"file": lora.name, "sha256": hashlib.sha256(lora.read_bytes()).hexdigest(), "scale": 0.5}
    assert recipe.to_dict()["tuned_for"] == TUNED_FOR | {"scheduler": scheduler, "loras": [record]}
    assert dqc.compare(TOY_FLUX, recipe, TOY_PROMPTS[:1], probes=0, **options).warnings == []
    assert said() == []
    wider = {"arguments": QUICK["arguments"] | {"width": 80}, "steps": 1}
    (warning,) = dqc.compare(TOY_FLUX, recipe, TOY_PROMPTS[:1], probes=0, **wider).warnings
    for departure in ("width 64, not 80", "steps 2, not 1", f"scheduler {scheduler}, not", "at 0.5, not no LoRA"):
        assert departure in warning
    pipe = toy(recipe, lora=f"{lora}:0.5")
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=4)
    said()
    paint(pipe, steps=2)
    assert said() == []
    pipe.scheduler.set_shift(3)
    paint(pipe, steps=2)
    assert said() == [f"scheduler {scheduler}, not FlowMatchEulerDiscreteScheduler:shift=3"]
