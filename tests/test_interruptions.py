"""kill -9, Ctrl-C and a full disk."""

import shutil
from types import SimpleNamespace

import pytest

import dqc
from dqc.checkpoint import journal, manifest
from dqc.generation.generator import Generator
from dqc.loading import stream
from dqc.loading.file_to_file import quantize_files
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import TOY_FLAGS, dqc_command
from tests.support.forks import forked_python

MANY_POINTS = [pytest.param(command, 12, marks=pytest.mark.sweep) for command in ("quantize", "compare", "tune")]


@pytest.mark.parametrize(("command", "points"), [("quantize", 4), ("compare", 2), ("tune", 1), *MANY_POINTS])
@pytest.mark.slow
def test_a_fault_at_any_point_harms_nothing_and_a_rerun_finishes(command, points, tmp_path):
    result = forked_python("-m", "tests.support.faults", command, tmp_path, points, TORCH_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout.split()[-1]) > points


@pytest.mark.parametrize(("second_method", "redone"), [("int8", 1), ("fp8", 20)])
def test_quantize_goes_on_where_it_stopped_unless_the_job_changed(tmp_path, monkeypatch, second_method, redone):
    quantize_pieces, layers = stream.quantize_pieces, []

    def counting(source, *others):
        layers.append(source.name)
        if len(layers) == 20:
            raise KeyboardInterrupt
        return quantize_pieces(source, *others)

    total = sum(1 for row in quantize_files(TOY_FLUX, dqc.Recipe.of(second_method), tmp_path / "whole") if row.spec)
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_ENTRIES", -1)
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr(stream, "quantize_pieces", counting)
    with pytest.raises(KeyboardInterrupt):
        quantize_files(TOY_FLUX, dqc.Recipe.of("int8"), tmp_path / "out")
    with pytest.raises(dqc.DqcError):
        dqc.load(tmp_path / ".out.partial")
    quantize_files(TOY_FLUX, dqc.Recipe.of(second_method), tmp_path / "out")
    assert len(layers) == total + redone
    assert len({(tmp_path / name / manifest.MANIFEST).read_text() for name in ("whole", "out")}) == 1


@pytest.mark.parametrize("command", [("compare", TOY_FLUX, "int8"), ("tune", TOY_FLUX, "-m", "int8", "--min-psnr", 9)])
def test_a_full_disk_is_found_before_generating(command, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.delattr(Generator, "generate")
    result = dqc_command(*command, *TOY_FLAGS, "--offline", "-o", tmp_path / "out.yaml")
    assert (result.exit_code, "Make room" in result.stderr) == (2, True)
