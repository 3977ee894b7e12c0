import json
import subprocess
import sys
from pathlib import Path


def live(*arguments):
    command = [sys.executable, "-m", "benchmarks.live", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120)


def test_the_simulator_and_the_picker_run_the_same_workload(tmp_path):
    trace = tmp_path / "trace.jsonl"
    row = {"input_length": 600, "output_length": 20, "hash_ids": [0, 1]}
    trace.write_text("\n".join(json.dumps({"timestamp": at, **row}) for at in (0, 100, 200)))
    done = live(str(trace), "--pods=1", "--no-smg", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [(each["requests"], each["failed"]) for each in report["results"].values()] == [(3, 0)] * 2
    assert {"TTFT p90", "TPOT p90"} <= report["simulator_error"].keys()
    assert "not of the length" not in done.stdout


def test_a_missing_smg_is_reported_before_anything_runs(tmp_path):
    done = live("multi-turn", f"--smg={tmp_path / 'smg'}")
    assert done.returncode == 1
    assert "pip install smg" in done.stderr
