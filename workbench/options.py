"""Flags as Kubernetes users expect them: Go-style booleans and durations, sizes, and TOKENWAY_* variables."""

import math
import re
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PORT = click.IntRange(1, 65535)
_SECONDS_OF_UNIT = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6}


class _EnvironmentOption(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # A Service named tokenway makes Kubernetes inject TOKENWAY_PORT=tcp://10.0.0.1:80.
        if value is not None and value.startswith("tcp://") and isinstance(self.type, click.IntRange):
            return None
        return value


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag that also reads TOKENWAY_<FLAG>."""
    variable = "TOKENWAY_" + flag.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, *names, cls=_EnvironmentOption, envvar=variable, **settings)


def switch(
    flag: str, *names: str, default: bool | None = False, **settings: Any
) -> Callable[[Command], Command]:
    """A boolean flag, written bare or as --flag=false."""
    return option(flag, *names, type=bool, is_flag=False, flag_value=True, default=default, **settings)


def stacked(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several flags, which --help lists in this order."""

    def apply(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return apply


class Number(click.FloatRange):
    """A range that refuses infinity, and NaN, which passes every comparison."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a finite number", param, ctx)
        return number


class Duration(click.ParamType[float]):
    """Go's spelling (50ms, 1h30m), or a bare number of seconds. Converts to seconds."""

    name = "duration"
    _PART = re.compile(r"(\d+\.?\d*|\.\d+)(ms|us|s|m|h|$)")

    def __init__(self, *, allow_zero: bool = False) -> None:
        self._allow_zero = allow_zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        parts = self._PART.findall(text)
        if not parts or "".join(map("".join, parts)) != text or (len(parts) > 1 and not parts[-1][1]):
            self.fail(f"{value!r} is not a duration such as 250ms, 30s or 5m", param, ctx)
        seconds = sum(float(number) * _SECONDS_OF_UNIT[unit or "s"] for number, unit in parts)
        if seconds == 0 and not self._allow_zero:
            self.fail("must be longer than zero", param, ctx)
        return seconds


class ByteSize(click.ParamType[int]):
    """A Kubernetes quantity (64Mi, 1G), with or without a final B. Converts to bytes."""

    name = "size"
    _SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmg])(i?))?b?", re.IGNORECASE)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = self._SIZE.fullmatch(str(value).strip())
        if match is None:
            self.fail(f"{value!r} is not a size such as 1048576, 64Mi or 1G", param, ctx)
        number, prefix, binary = match.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " kmg".index((prefix or " ").lower()))
        if size == 0:
            self.fail("must be at least one byte", param, ctx)
        return size


def as_duration(seconds: float) -> str:
    """A default as --help shows it: in the largest unit that makes it whole."""
    for unit, size in _SECONDS_OF_UNIT.items():
        if seconds >= size and (seconds / size).is_integer():
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:f}s"


def as_size(size_bytes: int) -> str:
    """Likewise for a size."""
    for unit, size in (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if size_bytes % size == 0:
            return f"{size_bytes // size}{unit}"
    return str(size_bytes)


def _check_host(ctx: click.Context, param: click.Parameter, host: str) -> str:
    try:
        socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        raise click.BadParameter(f"{host!r} is neither an IP address nor a known name") from None
    return host


host_option = option("--host", default="127.0.0.1", callback=_check_host, help="Address to listen on.")
