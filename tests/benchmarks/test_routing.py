from click.testing import CliRunner

from benchmarks.routing import main


def test_a_missing_trace_is_named_in_one_line(tmp_path):
    result = CliRunner().invoke(main, [str(tmp_path), "--workload=azure", "--jobs=1"], catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "azure_conversation.csv: no such file" in line
