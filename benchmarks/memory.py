"""The peak resident memory of a real `tokenway backend` process under load."""

import asyncio
import math
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import torch
from safetensors import safe_open

from backend.model.checkpoint import weight_files
from backend.model.config import read_config
from backend.model.kv_tensors import bytes_per_token
from workbench.processes import free_port
from workbench.stack import tokenway_command

ALLOWANCE_BYTES = 600_000_000
_BLOCK_SIZE = 16
_TIMEOUT_S = 240
_POLL_S = 0.1
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "logprobs": 5}


@dataclass(frozen=True, slots=True)
class MemoryLoad:
    long_prompts: list[list[int]]
    short_prompts: list[list[int]]
    new_tokens: int
    num_blocks: int  # few enough to fill: a page that is never written would flatter the result


@dataclass(frozen=True, slots=True)
class Memory:
    peak_rss_bytes: int
    limit_bytes: int
    weights_bytes: int
    touched_pool_bytes: int
    peak_pool_usage: float
    peak_running: int


def measure_memory(folder: Path, threads: int, load: MemoryLoad) -> Memory:
    peak_rss, usage, running = asyncio.run(_serve_and_load(folder, threads, load))
    # The highest usage seen is a lower bound on what was written, so the limit errs against us.
    pool = round(usage * load.num_blocks) * _BLOCK_SIZE * bytes_per_token(read_config(folder), torch.float32)
    weights = _count_parameters(folder) * torch.float32.itemsize
    return Memory(peak_rss, weights + pool + ALLOWANCE_BYTES, weights, pool, usage, running)


async def _serve_and_load(folder: Path, threads: int, load: MemoryLoad) -> tuple[int, float, int]:
    port = free_port()
    flags = (
        f"--port {port} --served-model-name bench --device cpu --dtype float32 --threads {threads} "
        f"--block-size {_BLOCK_SIZE} --num-gpu-blocks-override {load.num_blocks} --log-level error"
    )
    command = tokenway_command("backend", "--model", folder, *flags.split())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOKENWAY_")}
    server = await asyncio.create_subprocess_exec(*command, env=environment, stdout=sys.__stderr__)
    try:
        async with asyncio.timeout(_TIMEOUT_S), _client(port) as http:
            await _wait_until_healthy(http, server)
            usage, running = await _watch(http, asyncio.create_task(_send(http, load)))
        return _peak_rss(server.pid), usage, running
    finally:
        if server.returncode is None:
            server.send_signal(signal.SIGTERM)
        await server.wait()


def _client(port: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0))


async def _wait_until_healthy(http: aiohttp.ClientSession, server: asyncio.subprocess.Process) -> None:
    while server.returncode is None:
        await asyncio.sleep(_POLL_S)
        try:
            async with http.get("/health") as response:
                if response.ok:
                    return
        except aiohttp.ClientConnectionError:
            continue
    raise RuntimeError(f"the backend exited with status {server.returncode}")


async def _send(http: aiohttp.ClientSession, load: MemoryLoad) -> None:
    for prompts in (load.long_prompts, load.short_prompts):
        # A salt each, or the prefix cache would spare the server some of the work.
        bodies = [
            {"prompt": prompt, "max_tokens": load.new_tokens, "cache_salt": f"{len(prompt)}-{index}"}
            for index, prompt in enumerate(prompts)
        ]
        await asyncio.gather(*(_complete(http, body) for body in bodies))


async def _complete(http: aiohttp.ClientSession, body: dict[str, Any]) -> None:
    options = {"model": "bench", "stream": True, "ignore_eos": True, **_SAMPLING}
    async with http.post("/v1/completions", json=body | options) as response:
        text = await response.text()
    if '"finish_reason":"length"' not in text:
        raise RuntimeError(f"a request did not finish: {response.status} {text[-300:]}")


async def _watch(http: aiohttp.ClientSession, sending: asyncio.Task[None]) -> tuple[float, int]:
    """The highest pool usage and number of running requests seen until the load ends."""
    usage = running = 0.0
    while not sending.done():
        async with http.get("/metrics") as response:
            metrics = await response.text()
        usage = max(usage, _gauge(metrics, "kv_cache_usage_perc"))
        running = max(running, _gauge(metrics, "num_requests_running"))
        await asyncio.wait([sending], timeout=_POLL_S)
    sending.result()
    return usage, int(running)


def _gauge(metrics: str, name: str) -> float:
    return float(re.findall(rf"^vllm:{name}\b.* (\S+)$", metrics, re.MULTILINE)[0])


def _peak_rss(pid: int) -> int:
    """Linux's high-water mark, which includes start-up and misses no spike."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024


def _count_parameters(folder: Path) -> int:
    count = 0
    for path in weight_files(folder):
        with safe_open(path, framework="pt") as file:
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count
