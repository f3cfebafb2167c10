import pytest

from benchmarks.figures import runner
from benchmarks.figures.sections import Part
from dqc.errors import DqcError

# It measures what the file that it is given holds, and fails if there is none.
BENCHMARK = """
import json, os, pathlib, sys
row, column, source = sys.argv[1:]
rows = {row: {column: pathlib.Path(source).read_text()}}
table = {"method": f"By hand. In {column}.", "subject": "Tool", "rows": rows}
pathlib.Path(os.environ["BENCHMARK_RESULT"]).write_text(json.dumps(table))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Two benchmarks that make one table, in a repository of their own."""
    monkeypatch.setattr(runner, "ROOT", tmp_path)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/reading.py").write_text(BENCHMARK)
    parts = [Part("benchmarks.reading dqc MB size"), Part("benchmarks.reading 'a peer' Seconds time", is_timed=True)]

    def write_page(**readings):
        for name, reading in readings.items():
            (tmp_path / name).write_text(reading)
        runner.write_page(tmp_path / "page.md", {"Loading": parts}, "a CPU", tmp_path / "work")
        return (tmp_path / "page.md").read_text()

    return write_page


def test_each_run_writes_its_own_figures_in_one_table(write):
    write(size="1", time="2")
    page = write(size="3", time="4")
    table = "| Tool | MB | Seconds |\n|---|---|---|\n| dqc | 3 |  |\n| a peer |  | 4 |\n"
    assert f"## Loading\n\nBy hand. In MB. In Seconds.\n\n{table}" in page


@pytest.mark.parametrize(("edit", "size"), [("", "1"), ("# changed", "3")])
def test_a_failed_run_leaves_the_page_and_resumes_unless_the_code_changed(write, tmp_path, edit, size):
    (tmp_path / "page.md").write_text("earlier")
    with pytest.raises(DqcError, match="'a peer' Seconds time"):
        write(size="1")
    assert (tmp_path / "page.md").read_text() == "earlier"
    (tmp_path / "benchmarks/reading.py").write_text(BENCHMARK + edit)
    assert f"| dqc | {size} |" in write(size="3", time="4")


def test_a_missing_peer_is_named():
    with pytest.raises(DqcError, match="needs an-absent-peer"):
        runner.describe_machine(["torch", "an-absent-peer"])
