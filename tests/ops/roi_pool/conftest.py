import pytest


@pytest.fixture(autouse=True)
def always_both_ways(both_ways):
    """See `tests/support/strategies.py`."""
