import pytest

from tests.support.simulated_card import simulated_card


@pytest.fixture
def card():
    """Small enough that the backend check tries few rows."""
    with simulated_card(memory=30 * 10**6) as card:
        yield card
