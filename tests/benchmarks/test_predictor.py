from benchmarks.predictor import evaluate
from workbench.simulator.pod import PodSpec
from workbench.workloads.generated import shared_prefix


def test_it_scores_both_latencies_with_and_without_tokens_in_flight_on_later_requests():
    rows = evaluate("small", shared_prefix(360, 0), [PodSpec(step_noise=0.1)], seed=0)
    assert len({(row.measure, row.in_flight_features) for row in rows}) == 4
    assert all(120 <= row.test_samples < 200 and 0 < row.median_error < 1 for row in rows)
