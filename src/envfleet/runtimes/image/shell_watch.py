"""Times and kills commands for the agent's event loop. /proc is read off the loop, as a box may have many threads."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from envfleet.shell import processes
from envfleet.shell.countdown import Countdown

MAX_SAMPLE_INTERVAL = 3.0
KILL_PAUSE = 0.01

Find = Callable[[], list[int]]


async def ends_in_time(ends: Collection[asyncio.Future[Any]], timeout: float, find: Find) -> bool:
    """Wait for any of `ends`, or until the processes that `find` gives have had `timeout` seconds in which to run."""
    return await ends_before(countdown_of(timeout, find), ends)


def countdown_of(timeout: float, find: Find) -> Countdown:
    """A countdown for the processes that `find` gives, which begins now."""
    return Countdown(timeout, find, MAX_SAMPLE_INTERVAL)


async def catch_up(countdown: Countdown) -> None:
    """Have a countdown add a stall that lasted until its command's end."""
    if not countdown.seconds_to_sleep():
        await asyncio.to_thread(countdown.expired)


async def ends_before(countdown: Countdown, ends: Collection[asyncio.Future[Any]]) -> bool:
    """Wait for any of `ends`, or until the countdown has expired."""
    while not any(end.done() for end in ends):
        done, _ = await asyncio.wait(ends, timeout=countdown.seconds_to_sleep(), return_when=asyncio.FIRST_COMPLETED)
        if not done and await asyncio.to_thread(countdown.expired):
            return any(end.done() for end in ends)
    return True


async def kill(find: Find) -> bool:
    """Kill what `find` gives until none of it runs, and say whether all of it was killed."""
    rounds = processes.killing(find, may_reap=lambda _: False)
    while (all_killed := await asyncio.to_thread(lambda: next(rounds))) is None:
        await asyncio.sleep(KILL_PAUSE)
    return all_killed
