from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded and free of deadlines, so that a run gives the same result on any machine.
settings.register_profile(
    "tokenway", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tokenway")


@pytest.fixture(scope="session")
def shared_data():
    """Recordings and public traces that are not ours to ship; tests that read them are extras."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the optional folder of recordings and traces (../shared/data) is absent")
    return folder
