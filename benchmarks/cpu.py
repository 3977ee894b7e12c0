"""How busy the machine was during a live run, and with what. Linux only: elsewhere there are no figures."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.processes import Processes


class CpuUse(NamedTuple):
    machine: float | None  # share of the usable cores' time, other programs included
    cores: dict[str, float]  # mean cores taken by each kind of process


class CpuMeter:
    def __init__(self, processes: Processes) -> None:
        self._pids = {name: child.pid for name, child in processes.running.items()} | {"bench": os.getpid()}
        self._started_at, self._ticks, self._machine = time.monotonic(), self._read_ticks(), _machine_ticks()

    def read(self) -> CpuUse:
        """Since the meter was made."""
        ticks_of_a_core = (time.monotonic() - self._started_at) * os.sysconf("SC_CLK_TCK")
        cores = {
            kind: (now - self._ticks[kind]) / ticks_of_a_core for kind, now in self._read_ticks().items()
        }
        idle, total = (now - before for now, before in zip(_machine_ticks(), self._machine, strict=True))
        return CpuUse(1 - idle / total if total else None, cores)

    def _read_ticks(self) -> dict[str, int]:
        ticks: dict[str, int] = defaultdict(int)
        for name, pid in self._pids.items():
            with suppress(OSError):
                user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
                ticks[name.split()[0]] += int(user) + int(system)
        return ticks


def _machine_ticks() -> tuple[int, int]:
    """Idle and total."""
    try:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except OSError:
        return 0, 0
    usable = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    ticks = [list(map(int, row[1:9])) for row in rows if row[0] in usable]
    return sum(idle + waiting for _, _, _, idle, waiting, *_ in ticks), sum(map(sum, ticks))
