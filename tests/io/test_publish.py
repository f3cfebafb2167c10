import errno
import os
import stat
import sys
from contextlib import suppress

import pytest

from dqc.errors import DqcError
from dqc.io.cache import Cache
from dqc.io.disk import files_in, write_atomically
from dqc.io.publish import publish_files, publish_folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
def test_what_was_private_stays_so_while_it_is_written_and_after(tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    (out / "vae").mkdir(0o710)
    (file := out / "vae" / "weights").touch(0o600)
    with publish_folder(out, lambda: ["vae/weights"]) as staging:
        assert mode(staging.folder) == 0o700
        (staging.folder / "vae").mkdir()
        (staging.folder / "vae" / "weights").write_text("new")
    assert [mode(path) for path in (out, out / "vae", file)] == [0o700, 0o710, 0o600]
    with publish_files(file, lambda: [file.name]) as staging:
        (staging.folder / file.name).write_text("newer")
    assert (mode(file), file.read_text()) == (0o600, "newer")
    write_atomically(file, "newest")
    assert mode(file) == 0o600


def fail_after_some_work(out, error):
    with suppress(DqcError, type(error)), publish_folder(out, list) as staging:
        staging.work.mkdir(exist_ok=True)
        (staging.folder / "weights").write_text("half")
        raise error
    return files_in(staging.folder)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), MemoryError(), KeyboardInterrupt()])
def test_resumable_work_outlives_a_failure_and_then_a_refusal(error, tmp_path):
    assert fail_after_some_work(tmp_path / "out", error) == ["weights"]
    assert fail_after_some_work(tmp_path / "out", DqcError("Make room.")) == ["weights"]


def test_bad_input_leaves_nothing(tmp_path):
    fail_after_some_work(tmp_path / "out", DqcError("NaN"))
    assert os.listdir(tmp_path) == []


def test_a_cache_removes_the_old_files_of_killed_writers(tmp_path):
    old, recent, stranger = (tmp_path / f".a.entry.{name}.tmp" for name in ("0" * 32, "1" * 32, "mine"))
    for path in (old, recent, stranger):
        path.touch()
    for path in (old, stranger):
        os.utime(path, (0, 0))
    Cache(tmp_path).entry("key").write(b"value")
    assert set(tmp_path.glob("*.tmp")) == {recent, stranger}
