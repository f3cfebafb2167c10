"""Run a page's examples in order, with the toy in FLUX.1's place and at the toy's size."""

import functools
import re
import shlex
from pathlib import Path

import diffusers
import torch

import dqc
from dqc.tools.demo import TOY_ARGUMENTS, TOY_FLUX, TOY_PROMPTS
from tests.support.cli import dqc_command
from tests.support.loras import write_lora
from tests.support.models import quick_vae

ROOT = Path(__file__).parents[2]
STAND_INS = {"black-forest-labs/FLUX.1-dev": str(TOY_FLUX), '"cuda"': '"cpu"', "1024": "64"}


def run_page(page, folder, monkeypatch):
    """Return the number of examples. Blocks marked `text` are not ones."""
    call = diffusers.FluxPipeline.__call__

    @functools.wraps(call)
    @quick_vae()
    def small(*arguments, **keys):
        return call(*arguments, **keys | TOY_ARGUMENTS | {"num_inference_steps": 2})

    monkeypatch.chdir(folder)
    monkeypatch.setattr(diffusers.FluxPipeline, "__call__", small)
    monkeypatch.setattr("dqc.generation.sampling.builtin_prompts", lambda: list(TOY_PROMPTS[:2]))
    monkeypatch.setattr("dqc.tools.tune.sensitivity.CALLS", 2)
    monkeypatch.setattr("dqc.tools.tune.search.MOST_RECIPES", 3)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    Path(write_lora(folder, 1)).rename("style.safetensors")
    examples, names = re.findall(r"```(sh|python|yaml)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for language, text in examples:
        for real, stand_in in STAND_INS.items():
            text = text.replace(real, stand_in)
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            Path("recipe.yaml").write_text(text)
            dqc.load(TOY_FLUX, "recipe.yaml")
        for program, *arguments in (shlex.split(line, True) for line in text.splitlines() if language == "sh"):
            assert program == "dqc"
            result = dqc_command(*arguments)
            assert result.exit_code == 0, result.stderr or result.stdout
    return len(examples)
