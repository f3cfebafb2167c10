import pytest
from hypothesis import given
from hypothesis import strategies as st

from dqc import DqcError
from dqc.io.sizes import format_bytes, parse_bytes
from dqc.io.text import read_text

WESTERN = ["café", "Größe über Straße", "“quoted” – naïve, €5", "¿un niño? ½ × ™", "a\n" * 9000 + "é", "l’été à Noël…"]  # noqa: RUF001


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff")))
def test_any_utf8_text_reads_as_itself(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert read_text(tmp_path / "a.txt", 10_000) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", WESTERN, ids=range(len(WESTERN)))
def test_what_windows_and_excel_save(tmp_path, text, encoding, caplog):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt", 100_000) == text
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_sizes():
    typed = {"500MB": 5e8, "500m": 5e8, " 1.5 GB ": 1.5e9, "2GiB": 2**31, "2Gi": 2**31, "12": 12, "3 kb": 3000}
    assert {text: parse_bytes(text) for text in typed} == typed
    assert [format_bytes(size) for size in (1.54e9, 38e6, -2500)] == ["1.5 GB", "38.0 MB", "-2.5 kB"]


@pytest.mark.parametrize("text", ["1,5GB", "0", "-5", "GB", "5 gnomes", "8Gbit", "1 GB 2", "9" * 400 + "GB", ""])
def test_what_is_no_size(text):
    with pytest.raises(DqcError, match="is not a size"):
        parse_bytes(text)
