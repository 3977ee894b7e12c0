"""The status page and the spans of a real picker behind Envoy."""

from tests.end_to_end.conftest import token_prompt

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def test_a_request_is_explained_while_it_runs_and_its_trace_reaches_the_pod(rig, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    await rig.start("--tracing", pods=2)
    _, call = await rig.hold(token_prompt(600), headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
    assert TRACE in call.request.headers["traceparent"] and CALLER not in call.request.headers["traceparent"]
    url = f"http://127.0.0.1:{rig.ports.metrics}/status.json"
    async with rig.session.get(url, params={"request_id": call.request.headers["x-request-id"]}) as response:
        [decision] = (await response.json())["decisions"]
    assert (decision["prompt_tokens"], len(decision["candidates"]), decision["result"]) == (600, 2, None)
