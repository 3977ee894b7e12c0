"""A Prometheus histogram that is cheap to scrape.

A picker scrapes twenty times a second, and prometheus_client escapes and sorts every bucket's labels
each time, on the event loop that feeds the streams.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def _braces(labels: Mapping[str, str]) -> str:
    return "{" + ",".join(f'{key}="{labels[key].translate(_ESCAPES)}"' for key in sorted(labels)) + "}"


class Histogram:
    def __init__(self, name: str, meaning: str, labels: Mapping[str, str], bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._text: str | None = None
        self._heading = f"# HELP {name} {meaning}\n# TYPE {name} histogram\n"
        limits = [*map(floatToGoString, bounds), "+Inf"]
        self._series = [f"{name}_bucket{_braces({**labels, 'le': limit})}" for limit in limits]
        self._series += [f"{name}_count{_braces(labels)}", f"{name}_sum{_braces(labels)}"]

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = None

    def render(self) -> str:
        if self._text is None:
            values = [*accumulate(self._counts), sum(self._counts), self._sum]
            lines = [f"{series} {float(value)}\n" for series, value in zip(self._series, values, strict=True)]
            self._text = self._heading + "".join(lines)
        return self._text
