"""`dqc generate --vram`, on the simulated card."""

import json

import pytest
from PIL import Image

from dqc.tools.demo import TOY_FLUX
from dqc.tools.generate import run
from tests.support.cli import ONE_STEP_FLAGS, dqc_command
from tests.support.simulated_card import simulated_card

SIZE = ONE_STEP_FLAGS[:-2]


def options_for(vram):
    return json.loads(dqc_command("fit", TOY_FLUX, "--vram", vram, "--card", "h100", *SIZE, "--json").stdout)["options"]


@pytest.mark.slow
def test_vram_runs_what_fit_recommends(tmp_path, monkeypatch):
    vram = options_for("80GB")[0]["peak_bytes"] - 3_000_000
    best, modes, load = options_for(vram)[0], [], run.load_into_memory
    assert best["recipe"] != {"method": "none"}

    def watched(*arguments, offload, **keywords):
        modes.append(offload)
        return load(*arguments, offload=offload, **keywords)

    monkeypatch.setattr(run, "load_into_memory", watched)
    flags = "--prompt", "a circle", *ONE_STEP_FLAGS, "--device", "cuda", "-o", tmp_path / "a.png"
    with simulated_card(memory=30 * 10**6):
        assert "Nothing fits" in dqc_command("generate", TOY_FLUX, "--vram", "100KB", *flags).stderr
        result = dqc_command("generate", TOY_FLUX, "--vram", vram, *flags)
    assert result.exit_code == 0, result.stderr
    with Image.open(tmp_path / "a.png") as picture:
        assert json.loads(picture.info["dqc"])["recipe"] == best["recipe"]
    assert modes == [best["offload"]]
