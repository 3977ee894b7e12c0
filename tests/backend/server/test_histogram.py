import prometheus_client

from backend.server.histogram import Histogram


def test_it_writes_what_prometheus_client_would():
    labels, bounds = {"engine": "0", "model_name": 'a "b"\\\n'}, (0.001, 1, 500_000)
    ours = Histogram("vllm:x", "Meaning.", labels, bounds)
    registry = prometheus_client.CollectorRegistry()
    family = prometheus_client.Histogram("vllm:x", "Meaning.", labels, registry=registry, buckets=bounds)
    for value in (0, 0.001, 0.5, 1, 7, 600_000):
        ours.observe(value)
        family.labels(**labels).observe(value)
        theirs = prometheus_client.generate_latest(registry).decode().splitlines()
        assert ours.render().splitlines() == [line for line in theirs if "_created" not in line]
