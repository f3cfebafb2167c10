import json
import subprocess

import pytest

from benchmarks import gpu_check


def results(folder):
    return json.loads((folder / "results.json").read_text())["parts"]


def test_the_whole_script_runs_at_toy_size(tmp_path):
    status = gpu_check.main(["--toy", "--out", str(tmp_path)])
    parts = results(tmp_path)
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(gpu_check.BUDGETS, "ok")
    assert not status
    assert {row["method"] for row in parts["matmuls"]["rows"]} >= {"fp8", "mxfp4", "int8 weight-only"}
    assert all(row["× BF16"] > 0 for row in parts["int8"]["rows"] if row["contender"].startswith("dqc"))
    assert "dqc int8, compiled" in (tmp_path / "results.txt").read_text()
    assert sum(gpu_check.BUDGETS.values()) < 8 * 60


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_failing_part_does_not_stop_the_rest(tmp_path, monkeypatch, fault):
    def run(command, stdout, timeout, **options):
        if "pytest" in command and fault == "hang":
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, -11 if "pytest" in command else 0)

    monkeypatch.setattr(gpu_check.subprocess, "run", run)
    assert gpu_check.main(["--toy", "--out", str(tmp_path)])
    assert [part["status"] == "ok" for part in results(tmp_path).values()] == [False, True, True, True]
