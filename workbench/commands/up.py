"""tokenway up"""

import importlib.util
import json
import shlex
import signal
import socket
import tempfile
import time
from pathlib import Path

import click

from backend.config import SIMULATED_MODEL_NAME
from backend.errors import StartupError
from backend.model.host import usable_cpus
from picker.pool.address import format_address
from picker.routing.policies import DEFAULT_POLICY, POLICIES
from workbench import stack
from workbench.options import PORT, host_option, option, switch
from workbench.processes import LaunchError, Processes, allow_many_connections, claim_port, free_port

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL_METRICS_PORT = 9090
_CHILD_FLAGS = ("--log-format", "text", "--drain-timeout", "0")


@click.command("up")
@option("--model", help=f"Hub name or folder.  [default: {DEFAULT_MODEL}]")
@option("--pods", type=click.IntRange(1, 256), default=2, help="How many model servers.")
@option(
    "--prefill-pods", type=click.IntRange(0, 256), default=0, help="Further ones, which only run prompts."
)
@option("--split-min-tokens", type=click.IntRange(0), help="Uncached tokens from which those are used.")
@host_option
@option("--port", type=PORT, default=8080, help="Where Envoy takes requests.")
@option("--metrics-port", type=PORT, help=f"The picker's metrics.  [default: {_USUAL_METRICS_PORT} if free]")
@switch("--simulated", help="Pods run a timing model: no torch, no download.")
@option("--policy", type=click.Choice(list(POLICIES)), default=DEFAULT_POLICY, help="How to pick.")
@option("--record", type=click.Path(dir_okay=False), help="Write traffic as a trace for simulate.")
@option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="warning")
def command(
    model: str | None,
    pods: int,
    prefill_pods: int,
    split_min_tokens: int | None,
    host: str,
    port: int,
    metrics_port: int | None,
    simulated: bool,
    policy: str,
    record: str | None,
    log_level: str,
) -> None:
    """Run Envoy, the picker and model servers on this machine, until Ctrl-C."""
    from workbench.envoy_config import Gateway, envoy_config

    model = model or (SIMULATED_MODEL_NAME if simulated else DEFAULT_MODEL)
    flags = [*_CHILD_FLAGS, "--log-level", log_level]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    allow_many_connections()
    try:
        stack.find_envoy()
        claim_port(host, port)
        host = str(
            socket.getaddrinfo(host, port, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0]
        )
        if metrics_port is not None:
            claim_port(stack.LOOPBACK, metrics_port)
        total = pods + prefill_pods
        pod_flags = [
            "--model",
            model,
            *flags,
            *(["--simulated"] if simulated else _prepare_real_pods(model, total)),
        ]
        with tempfile.TemporaryDirectory(prefix="tokenway-") as folder, Processes() as processes:
            click.echo(f"Starting {total} model server{'s' * (total > 1)} for {model} ...", err=True)
            prefillers = stack.start_pods(processes, [pod_flags] * prefill_pods)
            addresses = stack.start_pods(
                processes, [[*pod_flags, "--prefill-allow", ",".join(prefillers)]] * pods
            )
            flags += ["--endpoints-file", _list_endpoints(Path(folder), addresses, prefillers)]
            if split_min_tokens is not None:
                flags += ["--split-min-tokens", str(split_min_tokens)]
            if record:
                flags += ["--record", record]
            ports = stack.start_picker(
                processes,
                ["--policy", policy, "--secure-serving=true", *flags],
                metrics_port or free_port(_USUAL_METRICS_PORT),
            )
            stack.start_envoy(processes, envoy_config(Gateway(host, port, ports.grpc)), Path(folder))
            _announce(
                format_address(stack.reachable_host(host), port), model, addresses, prefillers, ports.metrics
            )
            _supervise(processes)
    except (LaunchError, StartupError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("\nStopped.", err=True)


def _prepare_real_pods(model: str, pods: int) -> list[object]:
    """Downloads the model once for all pods, and returns the flags that share the machine among them."""
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
    from backend.model.checkpoint import resolve_checkpoint

    resolve_checkpoint(model)
    return ["--threads", max(1, usable_cpus() // pods), "--gpu-memory-utilization", 0.8 / pods]


def _list_endpoints(folder: Path, pods: list[str], prefillers: list[str]) -> str:
    entries = [*pods, *({"address": each, "labels": {"llm-d.ai/role": "prefill"}} for each in prefillers)]
    path = folder / "endpoints.json"
    path.write_text(json.dumps({"version": 1, "endpoints": entries}))
    return str(path)


def _announce(address: str, model: str, pods: list[str], prefillers: list[str], metrics_port: int) -> None:
    prefill_line = f"  prefill  {' '.join(prefillers)}\n" if prefillers else ""
    question = {"role": "user", "content": "What is the capital of France?"}
    body = shlex.quote(json.dumps({"model": model, "messages": [question]}))
    click.echo(
        f"\nTokenway is ready at http://{address}/v1\n"
        f"  model    {model}\n"
        f"  pods     {' '.join(pods)}\n{prefill_line}"
        f"  status   http://{stack.LOOPBACK}:{metrics_port}/\n"
        f"  metrics  http://{stack.LOOPBACK}:{metrics_port}/metrics\n\n"
        f"curl http://{address}/v1/chat/completions -H 'content-type: application/json' -d {body}\n\n"
        "Ctrl-C stops everything."
    )


def _supervise(processes: Processes) -> None:
    while True:
        time.sleep(0.2)
        for name, status in processes.take_exited().items():
            if not name.startswith("pod") or not any(left.startswith("pod") for left in processes.running):
                raise LaunchError(f"{name} exited with status {status}")
            click.echo(f"tokenway: {name} exited with status {status}; the others carry on", err=True)
