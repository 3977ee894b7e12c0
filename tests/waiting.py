"""Waiting for a state. Deadlines are generous: they end a broken test and measure nothing."""

import asyncio
import inspect
import time

DEADLINE_SECONDS = 30


async def eventually(read, expected=True):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while True:
        value = read()
        if inspect.isawaitable(value):
            value = await value
        if value == expected or time.monotonic() > deadline:
            assert value == expected
            return
        await asyncio.sleep(0.02)
