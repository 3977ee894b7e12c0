"""The thread that owns the engine and the runner. Others reach it only through its inbox."""

import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from random import Random
from typing import NamedTuple, Protocol

from backend.engine.engine import Engine
from backend.engine.request import Output, Request
from backend.engine.stats import IterationStats, Load
from backend.server.loading import LoadedModel


class Report(NamedTuple):
    """Everything that a step produced, handed over at once to cost the event loop one wake-up."""

    outputs: list[tuple[Request, Output]]
    stats: IterationStats


class LoadSnapshot(NamedTuple):
    load: Load
    num_received: int  # samples taken from the inbox since the start, all of them reflected in `load`


class Listener(Protocol):
    """Its methods are called on the engine's thread."""

    def on_loaded(self, model: LoadedModel) -> None: ...

    def on_report(self, report: Report) -> None: ...

    def on_failure(self, error: BaseException) -> None: ...


class _Add(NamedTuple):
    requests: list[Request]


class _Abort(NamedTuple):
    requests: list[Request]


class EngineThread:
    def __init__(self, load: Callable[[], LoadedModel], listener: Listener, *, prefix_caching: bool) -> None:
        self._load = load
        self._listener = listener
        self._prefix_caching = prefix_caching
        self._inbox: SimpleQueue[_Add | _Abort | None] = SimpleQueue()
        self._outputs: list[tuple[Request, Output]] = []
        self._num_received = 0
        # A daemon, because neither a download nor a step can be interrupted.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.snapshot = LoadSnapshot(Load(), 0)  # replaced whole, so any thread may read it

    def start(self) -> None:
        self._thread.start()

    def add(self, requests: list[Request]) -> None:
        self._inbox.put(_Add(requests))

    def abort(self, requests: list[Request]) -> None:
        self._inbox.put(_Abort(requests))

    def stop(self, timeout_s: float) -> bool:
        """Returns whether the thread has ended."""
        self._inbox.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            model = self._load()
            engine = Engine(
                model.limits,
                model.tokenizer,
                clock=time.monotonic,
                random=Random(),
                prefix_caching=self._prefix_caching,
            )
            self._listener.on_loaded(model)
            while self._read_inbox(engine):
                self._step(engine, model)
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            self._listener.on_failure(error)

    def _read_inbox(self, engine: Engine) -> bool:
        """Waits for a message if the engine is idle. Returns False when told to stop."""
        # Only what is there now, so that a flood of arrivals cannot hold up the next step.
        for _ in range(self._inbox.qsize() or int(not engine.has_work)):
            message = self._inbox.get()
            if message is None:
                return False
            for request in message.requests:
                if isinstance(message, _Add):
                    engine.add(request, partial(self._collect, request))
                    self._num_received += request.n
                else:
                    engine.abort(request)
        return True

    def _collect(self, request: Request, output: Output) -> None:
        self._outputs.append((request, output))

    def _step(self, engine: Engine, model: LoadedModel) -> None:
        if engine.has_work:
            batch = engine.schedule()
            self.snapshot = LoadSnapshot(engine.load, self._num_received)  # a step can take seconds
            engine.complete(batch, model.runner.execute(batch.plan))
        # Before the report, so that a client that has its last token never sees itself in the gauges.
        self.snapshot = LoadSnapshot(engine.load, self._num_received)
        outputs, self._outputs = self._outputs, []
        self._listener.on_report(Report(outputs, engine.take_stats()))
