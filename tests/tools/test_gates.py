import numpy as np
import pytest
from PIL import Image

import dqc
from dqc.tools.metrics.scores import Gates, PairScore
from tests.support.cli import dqc_command

pytestmark = pytest.mark.usefixtures("without_lpips")
NOISE = np.random.default_rng(0).integers(0, 200, (4, 16, 16, 3), dtype=np.uint8)


def pairs(metric, scores):
    return [PairScore(**{metric: score}) for score in scores]


@pytest.mark.parametrize("gate", ["mean", "p95", "worst"])
@pytest.mark.parametrize(
    ("limit", "metric", "equal", "wrong"),
    [
        ({"min_psnr": 40}, "psnr", 100, 8),
        ({"min_psnr": 40}, "psnr", 85, 8),
        ({"max_lpips": 0.1}, "lpips", 0, 0.5),
        ({"min_ssim": 0.9}, "ssim", 1, 0.2),
    ],
)
def test_equal_pictures_lift_no_gate(gate, limit, metric, equal, wrong):
    gates = Gates(gate=gate, **limit)
    assert list(gates.missed(pairs(metric, [equal] * 99))) == []
    (failure,) = gates.missed(pairs(metric, [equal] * 99 + [wrong]))
    assert f"{wrong} of the 1 outputs that differ" in failure


@pytest.mark.parametrize(
    ("wrong", "passing"), [(0, {"mean", "p95", "worst"}), (2, {"mean", "p95"}), (3, {"mean"}), (20, set())]
)
def test_each_gate_holds_its_statistic_and_counts_the_samples_over_the_limit(wrong, passing):
    scores = pairs("psnr", [20] * wrong + [45] * (40 - wrong))
    every = {word: Gates(gate=word.upper(), min_psnr=40) for word in ("mean", "p95", "worst")}
    assert {word for word, gates in every.items() if not list(gates.missed(scores))} == passing
    assert {gates.count_over(scores) for gates in every.values()} == {wrong}


def test_equal_frames_lift_no_clip(tmp_path):
    for side, last in (("a", NOISE[3]), ("b", NOISE[3] + 50)):
        (tmp_path / side).mkdir()
        first, *rest = map(Image.fromarray, [*NOISE[:3], last])
        first.save(tmp_path / side / "clip.png", save_all=True, append_images=rest)
    (candidate,) = dqc.compare_folders(tmp_path / "a", tmp_path / "b", min_psnr=40).candidates
    assert candidate.psnr.mean == pytest.approx(20 * np.log10(255 / 50))
    assert not candidate.passed


def test_the_flag_sets_the_status_and_every_form_gives_the_count(tmp_path):
    for side, changes in (("a", (0, 0, 0)), ("b", (1, 1, 5))):
        (tmp_path / side).mkdir()
        for number, change in enumerate(changes):
            Image.fromarray(NOISE[number] + change).save(tmp_path / side / f"{number}.png")
    command = "compare", tmp_path / "a", tmp_path / "b", "--min-psnr", 40, "-o", tmp_path / "out"
    assert "Choose from: mean, p95, worst" in dqc_command(*command, "--gate", "max").stderr
    assert dqc_command(*command).exit_code == 0
    result = dqc_command(*command, "--gate", "worst")
    assert result.exit_code == 1
    assert "worst PSNR 34.15 is below 40" in result.stdout
    for text in (result.stdout, *((tmp_path / "out" / name).read_text() for name in ("report.md", "report.html"))):
        assert "Over the limit" in text
        assert "1 of 3" in text
    assert dqc.Report.load(tmp_path / "out").candidates[0].over_limit == 1
