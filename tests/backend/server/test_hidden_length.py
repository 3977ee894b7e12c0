from dataclasses import replace

import pytest

from backend.config import BackendConfig
from backend.server.loading import load_model
from tests.backend.server.harness import running


@pytest.mark.parametrize(("simulated", "expected"), [(True, 40), (False, 16)])
async def test_only_a_simulated_pod_reads_the_hidden_length(simulated, expected):
    model = load_model(BackendConfig("sim", simulated=True, simulated_speed=1000))
    async with running(model if simulated else replace(model, simulated=False)) as server:
        _, reply = await server.post("/v1/completions", prompt="hello", simulated_output_tokens=40)
    assert reply["usage"]["completion_tokens"] == expected
