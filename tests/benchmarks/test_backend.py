"""The benchmark runs and its arithmetic is right. No test here depends on how fast anything is."""

import json
from dataclasses import asdict, replace

import pytest

from benchmarks.backend import TINY, render, run
from benchmarks.contenders import Reply
from benchmarks.memory import ALLOWANCE_BYTES
from benchmarks.speed import decode_rate
from workbench.commands.up import DEFAULT_MODEL


@pytest.fixture(scope="module")
def report():
    return run(DEFAULT_MODEL, threads=1, repeats=1, sizes=TINY)


def test_every_contender_does_every_row_and_gives_the_same_tokens(report):
    rows = json.loads(json.dumps(asdict(report)))["speed"]
    assert [row["work"] for row in rows] == ["Decode, 2 at once", "Decode, alone", "Prefill, 16 tokens"]
    for row in rows:
        rates = row["tokens_per_s"]
        assert row["tokens_agree"]
        assert row["ratio"] == rates["tokenway"] / max(rates["generate"], rates["generate_batch"])


def test_the_memory_limit_is_weights_plus_pool_plus_the_allowance(report):
    memory = report.memory
    assert memory.weights_bytes == 134_515_008 * 4
    assert memory.limit_bytes == memory.weights_bytes + memory.touched_pool_bytes + ALLOWANCE_BYTES
    assert memory.peak_rss_bytes > memory.weights_bytes


def test_the_table_shows_a_miss_and_a_disagreement(report):
    bad = replace(report.speed[0], ratio=0.5, tokens_agree=False)
    (line,) = [line for line in render(replace(report, speed=[bad])).splitlines() if bad.work in line]
    assert line.split()[-4:] == ["0.50", "1.8", "MISSED", "DIFFER"]


def test_the_decode_rate_leaves_out_prefills_and_the_thinning_tail():
    early, late = Reply([], [1, 10, 12, 14]), Reply([], [10, 12, 14, 14.5])
    assert decode_rate([early, late]) == 1.0
