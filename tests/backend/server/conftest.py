import pytest

from tests.backend.server.harness import running


@pytest.fixture
async def server():
    async with running(max_model_len=2048) as started:
        yield started
