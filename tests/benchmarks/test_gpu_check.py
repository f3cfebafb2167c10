import json
import sys

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import packages, parts, runner
from benchmarks.gpu_check.packages import PYPROJECT
from benchmarks.gpu_check.steps import StepTimer, Targets
from tests.support.cli import python
from tests.support.simulated_card import simulated_card

SEND = "from benchmarks.gpu_check.results import send; send({'contender': 'first', 'ms': 1.5});"


def results(folder):
    return json.loads((folder / "results.json").read_text())["parts"]


def with_parts(monkeypatch, **scripts):
    monkeypatch.setattr(runner, "command_for", lambda part, *rest: [sys.executable, "-c", scripts[part]])


def test_it_names_every_missing_package_before_it_imports_any(tmp_path):
    """With no site-packages but `packaging`, any import of torch or dqc would crash."""
    (tmp_path / "packaging").symlink_to(sys.modules["packaging"].__path__[0])
    result = python("-S", "-m", "benchmarks.gpu_check", PYTHONPATH=f"{PYPROJECT.parent}:{tmp_path}")
    *_, cure = result.stderr.splitlines()
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert {"pip", "install", "pydantic", "diffusers", "torch", "pytest", "torchao"} <= set(cure.split())


def test_a_dependencys_own_missing_package_is_named_too(monkeypatch):
    def requires(name):
        if name == "pydantic-core":
            raise packages.PackageNotFoundError(name)
        return ["Pydantic_Core==2", "absent; extra == 'email'"] if name == "pydantic" else None

    monkeypatch.setattr(packages, "requires", requires)
    assert packages.missing() == {"pydantic-core": "pydantic"}


def test_a_crash_or_a_hang_keeps_its_rows_and_its_traceback_and_stops_nothing_else(tmp_path, monkeypatch):
    with_parts(monkeypatch, fp8=SEND + "1 / 0", attention=SEND + "import time; time.sleep(600)", int8=SEND)
    monkeypatch.setattr(gpu_check, "SHARES", {"fp8": 1, "attention": 1, "int8": 20})
    assert gpu_check.main(["--out", str(tmp_path), "--minutes", "0.8"]) == 1
    found = results(tmp_path)
    assert [part["status"].split()[0] for part in found.values()] == ["failed", "stopped", "ok"]
    assert all(part["rows"] == [{"contender": "first", "ms": 1.5}] for part in found.values())
    assert "ZeroDivisionError" in (tmp_path / "log.txt").read_text()


def test_a_row_is_on_disk_while_its_part_still_runs(tmp_path, monkeypatch):
    wait = f"import time\nwhile 'first' not in open({str(tmp_path / 'results.txt')!r}).read(): time.sleep(0.01)"
    with_parts(monkeypatch, fp8=SEND + wait)
    assert gpu_check.main(["--out", str(tmp_path), "--only", "fp8", "--minutes", "1"]) == 0


def test_a_failing_test_is_reported_with_its_traceback_as_it_fails(tmp_path, monkeypatch):
    (tmp_path / "test_a.py").write_text("import os\ndef test_a():\n    assert 1 == 2\ndef test_b():\n    os._exit(9)")
    monkeypatch.setattr(runner, "GPU_TESTS", [str(tmp_path / "test_a.py")])
    monkeypatch.setattr(runner, "find_spec", lambda name: None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    assert gpu_check.main(["--out", str(tmp_path), "--only", "tests"]) == 1
    assert [row["failure"] for row in results(tmp_path)["tests"]["rows"]] == ["assert 1 == 2"]
    assert "def test_a():" in (tmp_path / "log.txt").read_text()


def test_a_contenders_failure_is_a_row_with_a_whole_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dqc.compile_blocks", lambda model, **options: 1 / 0)
    eager, compiled = StepTimer(True, tmp_path).ours({"method": "int8"}, Targets(eager_speedup=1e3))
    assert eager["H100 target"].endswith("MISSED")
    assert "aten::" in (tmp_path / "profile.txt").read_text()
    assert compiled["failure"] == "ZeroDivisionError: division by zero"
    assert "in _measure" in capsys.readouterr().err


def test_every_willing_kernel_gets_a_row_on_a_card(tmp_path):
    with simulated_card(memory=10**6):
        rows = list(parts.rows_of("kernels", True, tmp_path))
    assert {row["kernel"] for row in rows} >= {"scaled_mm", "int_mm", "dequantized"}
    assert all(row["× BF16"] > 0 and not row["failure"] for row in rows)


@pytest.mark.parametrize("part", ["attention", "wan", "trellis", "more"])
def test_the_other_parts_run_at_toy_size(part, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.compile_blocks", lambda model, **options: None)
    monkeypatch.setattr("benchmarks.gpu_check.steps.ROUNDS", 1)
    rows = list(parts.rows_of(part, True, tmp_path))
    assert not any(row.get("failure") for row in rows)
    assert rows[-1]["contender"].endswith("compiled")
    assert 0 < rows[-1]["error %"] < 5


def test_the_decoder_part_runs_at_toy_size(tmp_path):
    whole, *layers = parts.rows_of("decoder", True, tmp_path)
    assert 0 < whole["error"] < 0.05
    assert {row["failure"] for row in layers} == {None}


@pytest.mark.slow
def test_the_offload_part_runs_at_toy_size(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu_check.steps.ROUNDS", 1)
    rows = list(parts.rows_of("offload", True, tmp_path))
    assert [row.get("failure") for row in rows] == [None] * 4
    assert len({row["error %"] for row in rows}) == 1


def test_the_sparse_part_runs_at_toy_size(tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.compile_blocks", lambda model, **options: None)
    monkeypatch.setattr("benchmarks.gpu_check.steps.ROUNDS", 1)
    monkeypatch.setenv("DQC_ATTENTION", "sparse_reference")
    kernel, *steps = parts.rows_of("sparse", True, tmp_path)
    assert not any(row.get("failure") for row in (kernel, *steps))
    assert kernel["H100 target"] == "× exact ≥ 2.5: MISSED"
    assert steps[-1]["contender"] == "dqc fp8, sparse_attention 0.25, compiled"


@pytest.mark.slow
def test_the_script_runs_at_toy_size_without_the_packages_that_no_part_uses(tmp_path, monkeypatch):
    absent = dict.fromkeys(("av", "lpips", "gguf", "ruamel"))
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    status = gpu_check.main(["--toy", "--out", str(tmp_path), "--only", "int8", "tests", "--minutes", "40"])
    found = results(tmp_path)
    assert (status, found["int8"]["status"], found["tests"]["status"]) == (0, "ok", "ok")
    names = ["dqc int8", "dqc int8, compiled", "torchao int8, compiled"]
    assert [row["contender"] for row in found["int8"]["rows"]] == names
    assert "passed" in found["tests"]["rows"][0]["test"]
    assert "dqc int8, compiled" in (tmp_path / "profile.txt").read_text()
