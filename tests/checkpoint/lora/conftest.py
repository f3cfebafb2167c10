from functools import cache

import pytest

from tests.support.families import FAMILIES


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A family's small denoiser, saved alone."""

    @cache
    def saved(family):
        FAMILIES[family].build().save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return folder

    return saved


@pytest.fixture
def file(tmp_path):
    return tmp_path / "lora.safetensors"


@pytest.fixture(autouse=True)
def _pieces_that_cut_rows(monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.tensor_files.COPY_PIECE", 1001)
    monkeypatch.setattr("dqc.checkpoint.lora.matrices.BAND", 1001)
