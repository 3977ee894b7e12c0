"""tokenway backend as a process."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import urlopen

import pytest
from click.testing import CliRunner

from workbench.commands.backend import command
from workbench.processes import free_port

# An import of any of these fails, as it would without the backend extra.
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None);"
    "from workbench.cli import main; main()"
)


def arguments(port, *flags):
    return [sys.executable, "-c", WITHOUT_TORCH, "backend", "--port", str(port), *flags]


@contextmanager
def backend(*flags):
    port = free_port()
    with subprocess.Popen(
        arguments(port, "--simulated", *flags), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert json.loads(process.stderr.readline())["message"] == "ready"
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def stream(url, max_tokens):
    body = {"prompt": "a private matter", "max_tokens": max_tokens, "stream": True}
    return urlopen(f"{url}/v1/completions", json.dumps(body).encode())


def test_sigterm_lets_a_stream_finish_and_no_prompt_is_logged():
    with backend("--served-model-name", "a", "b,c", "--served-model-name=d", "--log-level", "debug") as (
        process,
        url,
    ):
        with urlopen(f"{url}/v1/models") as response:
            assert [model["id"] for model in json.load(response)["data"]] == ["a", "b", "c", "d"]
        with stream(url, 50) as response:
            process.terminate()
            assert response.read().count(b'"text":') == 50
        assert process.wait(30) == 0
        assert "private" not in process.stderr.read()


def test_a_second_signal_exits_without_draining():
    with backend("--drain-timeout", "1h") as (process, url), stream(url, 100_000):
        process.send_signal(signal.SIGINT)
        assert json.loads(process.stderr.readline())["message"] == "draining"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_a_taken_port_is_one_line_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run(arguments(port, "--model", "/absent"), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"tokenway: cannot listen on 127.0.0.1:{port}: Address already in use\n"


def test_a_failure_while_loading_is_one_line():
    flags = ("--simulated", "--num-gpu-blocks-override", "4", "--max-model-len", "65")
    result = subprocess.run(arguments(free_port(), *flags), capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--max-model-len 65 is more than the 64 tokens" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--model"),
        (["--simulated", "--simulated-speed", "nan"], "--simulated-speed"),
        (["--simulated", "--block-size", "0"], "--block-size"),
        (["--simulated", "--api-key", ""], "--api-key"),
        (["--simulated", "--prefill-allow", "127.0.0.1,localhost"], "'localhost' is not an IP address"),
    ],
)
def test_a_bad_flag_is_named(flags, cause, monkeypatch):
    monkeypatch.setattr("workbench.logs.configure", lambda *_: None)
    result = CliRunner().invoke(command, flags)
    assert (result.exit_code, cause in result.output) == (2, True)


@pytest.fixture
def config_of(monkeypatch):
    def parse(*flags):
        served = []
        monkeypatch.setattr("workbench.logs.configure", lambda *_: None)
        monkeypatch.setattr("backend.server.serve.serve", lambda config: served.append(config) or 0)
        result = CliRunner().invoke(command, flags)
        assert result.exit_code == 0, result.output
        return served[0]

    return parse


def test_a_vllm_command_line_is_understood(config_of):
    config = config_of(
        "org/a_b", "--no-enable-prefix-caching", "--max_model_len=64", "--enable-chunked-prefill"
    )
    assert (config.model, config.prefix_caching, config.max_model_len) == ("org/a_b", False, 64)
    config = config_of("--model=org/a_b")
    assert (config.model, config.prefix_caching) == ("org/a_b", True)


def test_vllms_key_variable_still_guards_the_server(config_of, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    assert config_of("m").api_key == "inherited"
    assert config_of("m", "--api-key", "given").api_key == "given"


def test_an_empty_events_endpoint_turns_events_off(config_of):
    assert config_of("m", "--kv-events-endpoint=").kv_events_endpoint is None
