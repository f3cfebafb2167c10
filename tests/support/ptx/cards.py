"""Run a test on each kind of card: a few cases in `make test`, more in CI, and all in the sweep."""

import pytest
import torch

CAPABILITIES = (89, 90, 100, 120)


def on_cards(names="", cases=((),), quick=(), slow=(), capabilities=CAPABILITIES):
    """Parametrize by `capability` and `names`. `quick` and `slow` list how their (capability, *case) begin."""
    rows = [(capability, *case) for capability in capabilities for case in cases]

    def begins(row, start):
        return row[: len(start)] == start

    def marks(row):
        if any(begins(row, start) for start in quick):
            return ()
        return pytest.mark.slow if any(begins(row, start) for start in slow) else pytest.mark.sweep

    unmatched = [start for start in (*quick, *slow) if not any(begins(row, start) for row in rows)]
    assert not unmatched, unmatched
    parameters = [pytest.param(*row, marks=marks(row), id="-".join(map(str, row))) for row in rows]
    return pytest.mark.parametrize(("capability", *names.split()), parameters)


def on_any_gpu(names="", cases=((),), **tiers):
    """For a test that takes the `gpu` fixture. A real GPU runs every case, in place of the simulated ones."""
    if not torch.cuda.is_available():
        return on_cards(names, cases, **tiers)
    major, minor = torch.cuda.get_device_capability()
    return on_cards(names, cases, quick=[()], capabilities=[10 * major + minor])
