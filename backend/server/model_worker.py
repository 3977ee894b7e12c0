"""Runs the model's work in order: at once, or on a thread of its own so that the engine can overlap it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeVar

Result = TypeVar("Result")


class ModelWorker:
    """Not a ThreadPoolExecutor, whose threads would hold up the process's exit until a step ends."""

    def __init__(self, *, own_thread: bool) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True) if own_thread else None

    def __enter__(self) -> Self:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._queue.put(None)
            self._thread.join()

    def submit(self, work: Callable[[], Result]) -> "Future[Result]":
        result: Future[Result] = Future()
        if self._thread:
            self._queue.put((work, result))
        else:
            _settle(work, result)
        return result

    def _run(self) -> None:
        while (entry := self._queue.get()) is not None:
            _settle(*entry)


def _settle(work: Callable[[], Result], result: "Future[Result]") -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)
