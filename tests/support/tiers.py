import pytest


def slow_but(quick, cases):
    """Parameters of which `make test` runs only the `quick` ones, and `make test-slow` the rest."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
