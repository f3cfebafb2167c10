"""A metric is one class and one line of a list."""

import json

import numpy as np
import pytest
from PIL import Image

import dqc
from dqc.tools.demo import TOY_FLUX, TOY_PROMPTS
from dqc.tools.metrics import METRICS
from dqc.tools.tune import search, sensitivity
from tests.support import pipelines
from tests.support.cli import python
from tests.support.made_up_metric import Tint
from tests.support.models import QUICK

pytestmark = pytest.mark.usefixtures("without_lpips")
NOISE = np.random.default_rng(0).integers(0, 200, (16, 16, 3), dtype=np.uint8)
COMMAND_LINE = """
import sys
from dqc.tools.metrics import METRICS
from tests.support.made_up_metric import Tint
METRICS.append(Tint())
from dqc.cli.main import app, main
for command in ("compare", "tune"):
    app([command, "--help"], standalone_mode=False)
assert not {"torch", "numpy"} & sys.modules.keys()
main()
"""


@pytest.fixture(autouse=True)
def listed():
    METRICS.append(metric := Tint())
    yield metric
    if metric in METRICS:
        METRICS.remove(metric)


@pytest.fixture
def sides(tmp_path):
    """Tints of 2 and 6, and a picture that has none."""
    for side, changes in (("a", (0, 0, 0)), ("b", (2, 6, 9))):
        (tmp_path / side).mkdir()
        for number, (pixels, change) in enumerate(zip((NOISE, NOISE, NOISE[:8]), changes, strict=True)):
            Image.fromarray(pixels + change).save(tmp_path / side / f"{number}.png")
    return tmp_path / "a", tmp_path / "b"


def test_it_is_scored_where_it_applies_gated_stored_and_drawn(sides, tmp_path, listed):
    report = dqc.compare_folders(*sides, max_tint=3, out=tmp_path / "report")
    (candidate,) = report.candidates
    assert [sample.tint for sample in candidate.samples] == [2, 6, None]
    assert (candidate.tint.mean, candidate.tint.max, report.gates.max_tint) == (4, 6, 3)
    assert candidate.failures == ["mean Tint 4 is above 3"]
    for name in ("report.md", "report.html"):
        text = (tmp_path / "report" / name).read_text()
        assert "Tint" in text
        assert "4.000" in text
    assert "Tint 6.000 levels" in text
    METRICS.remove(listed)  # A dqc that does not know it still opens the report whole.
    assert dqc.Report.load(tmp_path / "report") == report


def test_a_gate_out_of_range_or_with_nothing_to_check_never_passes(sides):
    with pytest.raises(dqc.DqcError, match="--max-tint must be between 0 and 255"):
        dqc.compare_folders(*sides, max_tint=-1)
    for path in (side / name for side in sides for name in ("0.png", "1.png")):
        path.unlink()
    assert "--max-tint cannot be checked" in dqc.compare_folders(*sides, max_tint=200).candidates[0].failures[0]


def test_compare_gates_it():
    report = dqc.compare(TOY_FLUX, ["none", "mxfp4"], TOY_PROMPTS[:1], probes=0, max_tint=0, **QUICK)
    assert [candidate.passed for candidate in report.candidates] == [True, False]
    assert report.candidates[1].quantization_error.tint.mean > 0


@pytest.mark.slow
def test_tune_takes_it_as_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 1)
    monkeypatch.setattr(search, "MOST_RECIPES", 2)
    options = {"steps": 1, "seeds": 2, "dtype": "float32", "out": tmp_path / "recipe.yaml"}
    tuning = dqc.tune(pipelines.unconditional(), "mxfp4", max_tint=0.02, **options)
    assert tuning.confirmed.tint.mean <= 0.02 < tuning.base.tint.mean
    assert "Met the budget (Tint ≤ 0.02 levels)" in (tmp_path / "recipe.report.html").read_text()
    assert json.loads((tmp_path / "recipe.report.json").read_text())["gates"]["max_tint"] == 0.02


@pytest.mark.slow
def test_it_has_a_flag_and_a_column_in_the_terminal(sides, tmp_path):
    result = python("-c", COMMAND_LINE, "compare", *sides, "--max-tint", 3, "-o", tmp_path / "out", HF_HUB_OFFLINE="1")
    assert result.returncode == 1, result.stderr
    assert result.stdout.count("A limit on Tint.") == 2
    header, _, row = result.stdout[result.stdout.rindex("Candidate") :].splitlines()[:3]
    assert (header.split()[-1], row.split()[-1]) == ("Tint", "4.000")
