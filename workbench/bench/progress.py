"""A run's progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def progress_bar(label: str, requests: int) -> Iterator[Callable[[], None]]:
    """Yields what to call as each request ends. Draws only on a terminal."""
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,  # drawing holds up the timing of replies
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as progress:
        yield partial(progress.advance, progress.add_task(escape(label), total=requests))
