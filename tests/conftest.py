import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from workbench import processes

# Seeded and free of deadlines, so that a run gives the same result on any machine.
settings.register_profile(
    "tokenway", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tokenway")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Each worker has ports of its own, as another could take a free one before its server starts.
_FIRST_PORT = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 3 * 3000
processes.PORT_RANGE = (_FIRST_PORT, _FIRST_PORT + 3000)


@pytest.fixture(scope="session")
def shared_data():
    """Recordings and public traces that are not ours to ship; tests that read them are extras."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the optional folder of recordings and traces (../shared/data) is absent")
    return folder


@pytest.fixture(autouse=True)
def default_log_levels():
    """Commands that a test runs in this process change the levels, which would hide a later test's logs."""
    logging.disable(logging.NOTSET)
    for package in ("picker", "backend", "workbench"):
        logging.getLogger(package).setLevel(logging.NOTSET)
