import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from dqc import RunError
from dqc.io.cache import Cache

DAMAGE = {
    "emptied": lambda raw: b"",
    "cut short": lambda raw: raw[:-5],
    "one bit flipped": lambda raw: bytes([raw[0] ^ 1]) + raw[1:],
    "zeroed": lambda raw: bytes(len(raw)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again_with_a_warning(tmp_path, caplog, damage):
    cache = Cache(tmp_path)
    assert [cache.remember("key", lambda: [1] * 20), cache.remember("key", lambda: 2)] == [[1] * 20] * 2
    path = cache.entry("key").path
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert cache.remember("key", lambda: 3) == 3
    assert "is damaged" in caplog.text


def test_a_change_to_dqcs_source_misses_an_entry_that_has_no_version(tmp_path, monkeypatch):
    Cache(tmp_path).remember("key", lambda: 1)
    monkeypatch.setattr("dqc.io.keys.source_digest", lambda: "another commit")
    assert Cache(tmp_path).remember("key", lambda: 2) == 2


def test_threads_compute_a_value_once(tmp_path):
    computed = []
    with ThreadPoolExecutor(4) as pool:
        values = pool.map(lambda n: Cache(tmp_path).remember("key", lambda: computed.append(n) or n), range(8))
    assert list(values) == computed * 8


def test_a_cache_that_cannot_be_written_names_itself(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DQC_CACHE", str(tmp_path / "file"))
    with pytest.raises(RunError, match="set DQC_CACHE"):
        Cache.named("any").entry("key").write(b"")
    assert Cache.named("any").remember("key", lambda: 1) == 1
    assert "set DQC_CACHE" in caplog.text


def test_pruning_drops_the_entries_that_were_used_longest_ago(tmp_path):
    entries = [Cache(tmp_path).entry(number) for number in range(5)]
    for age, entry in enumerate(entries):
        entry.write(bytes(84))
        os.utime(entry.path, (1000 - age, 1000 - age))
    (tmp_path / "mine.txt").write_bytes(bytes(1000))
    entries[2].read()
    Cache(tmp_path).prune(keep=[entries[4]], limit=250)
    assert [entry.path.exists() for entry in entries] == [True, False, True, False, True]
    assert (tmp_path / "mine.txt").exists()
