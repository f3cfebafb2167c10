from importlib.util import find_spec

import pytest

# `make test-sglang` runs these.
collect_ignore_glob = [] if find_spec("sglang") else ["test_*.py"]


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    from tests.support.sglang_on_cpu import start

    start(tmp_path_factory.mktemp("sglang") / "rendezvous")
