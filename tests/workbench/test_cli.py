import os
import socket
import subprocess
import sys

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.commands import up
from workbench.options import ByteSize, Duration, as_duration, as_size
from workbench.processes import free_port
from workbench.stack import tokenway_command


def failure_of(*arguments, **environment):
    result = subprocess.run(
        tokenway_command(*arguments),
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("tokenway: ")
    return line


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("picker", "--endpoints"),
        ("picker --endpoint 127.0.0.1:1", "--endpoints"),
        ("picker --endpoints 127.0.0.1", "port is missing"),
        ("picker --endpoints-file /no/such/file", "No such file"),
        ("picker --endpoints 127.0.0.1:1 --request-ttl soon", "'soon' is not a duration"),
        ("picker --endpoints 127.0.0.1:1 --secure-serving=maybe", "--secure-serving"),
        ("up --pods 0", "--pods"),
        ("up --host é..x", "--host"),
        ("picker --endpoints 127.0.0.1:1 --model-server-api-key é", "ASCII"),
        ("fly", "fly"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, cause):
    assert cause in failure_of(*arguments.split())


@pytest.mark.parametrize("flag", ["--grpc-port", "--grpc-health-port", "--metrics-port"])
def test_a_taken_picker_port_gets_one_line(flag, taken_port):
    ports = [f"{name}={free_port()}" for name in ("--grpc-port", "--grpc-health-port", "--metrics-port")]
    line = failure_of("picker", "--endpoints", "127.0.0.1:1", *ports, flag, taken_port)
    assert f"{taken_port} ({flag}): Address already in use" in line


def test_up_reports_a_taken_port_and_a_missing_model(taken_port, tmp_path):
    assert f"{taken_port}: Address already in use" in failure_of("up", "--port", taken_port)
    assert "twice" in failure_of("up", "--port", port := free_port(), "--metrics-port", port)
    assert str(tmp_path / "gone") in failure_of("up", "--port", free_port(), "--model", tmp_path / "gone")


def test_real_pods_share_the_containers_cpu_quota_and_not_the_hosts_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("backend.model.host._numbers", lambda path: [400_000, 100_000])
    monkeypatch.setattr("backend.model.checkpoint.resolve_checkpoint", lambda model: None)
    assert up._prepare_real_pods("model", pods=2)[:2] == ["--threads", 2]


def test_flags_are_read_from_the_environment_but_not_from_a_service_link(taken_port, tmp_path):
    assert str(taken_port) in failure_of("up", TOKENWAY_PORT=str(taken_port))
    link = {"TOKENWAY_METRICS_PORT": "tcp://127.0.0.1:80", "TOKENWAY_ENDPOINTS_FILE": str(tmp_path / "gone")}
    assert "gone" in failure_of("picker", **link)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("picker", {"torch", "backend", "workbench"}), ("backend", {"picker", "workbench"})],
)
def test_the_packages_stay_apart(package, forbidden):
    script = (
        f"import importlib, pkgutil, sys, {package}\n"
        f"for found in pkgutil.walk_packages({package}.__path__, '{package}.'):\n"
        "    importlib.import_module(found.name)\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert f"{package}.errors" in loaded
    assert not forbidden & loaded


@pytest.mark.parametrize(("text", "seconds"), [("50ms", 0.05), ("1h30m", 5400), ("1.5s", 1.5), ("2", 2)])
def test_durations(text, seconds):
    assert Duration().convert(text, None, None) == pytest.approx(seconds)


@pytest.mark.parametrize(("text", "size"), [("64Mi", 2**26), ("64MiB", 2**26), ("1G", 10**9), ("512", 512)])
def test_sizes(text, size):
    assert ByteSize().convert(text, None, None) == size


def test_defaults_are_shown_as_they_would_be_typed():
    assert [as_duration(each) for each in (3600, 300, 90, 0.2)] == ["1h", "5m", "90s", "200ms"]
    assert [as_size(each) for each in (2**30, 64 * 2**20, 1000)] == ["1Gi", "64Mi", "1000"]


@given(st.text("0123456789.hmsukMiGB- \n", max_size=8))
def test_any_text_is_a_positive_quantity_or_a_usage_error(text):
    for kind in (Duration(), ByteSize()):
        try:
            value = kind.convert(text, None, None)
        except click.BadParameter:
            continue
        assert value > 0
        assert "-" not in text
