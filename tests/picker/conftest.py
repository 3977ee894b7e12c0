import pytest

from picker.faults import faults_total


@pytest.fixture(autouse=True)
def no_faults():
    """Routing survives a bug in a filter, a scorer or an observer, so no test would otherwise see it."""
    before = faults_total.copy()
    yield
    assert faults_total == before
