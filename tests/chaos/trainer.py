"""The trainer's side of the run."""

import asyncio
import random
import time
from collections import Counter

from chaos import tasks
from chaos.oracle import CheckedRollout
from envfleet import RolloutLost

HANG_SECONDS = 300
MAX_TRIES = 10


class Trainer:
    """Plays each task through one of the balancers, and again from the start whenever its rollout is lost."""

    def __init__(self, balancers, tally, seed):
        self._balancers, self._tally, self._seed = balancers, tally, seed
        self.undisturbed = set()  # The entries of finished rollouts that were never replayed.
        self._finished = Counter()
        self._lost = Counter()
        self._recovered = 0
        self._slowest = 0.0

    async def play(self, number):
        for attempt in range(1, MAX_TRIES + 1):
            name, started = f"task{number}-try{attempt}", time.monotonic()
            playing = asyncio.create_task(self._play_once(number, name))
            # Not `asyncio.timeout`, which would wait for the rollout to close, and that may hang too.
            await asyncio.wait([playing], timeout=HANG_SECONDS)
            self._slowest = max(self._slowest, time.monotonic() - started)
            if not playing.done():
                playing.cancel()
                self._tally.fail("hangs", name)
                return
            error = playing.exception()
            if error is None:
                return
            if not isinstance(error, RolloutLost):
                self._tally.fail("other_errors", f"{name}: {error!r}")
                return
            self._lost[error.reason] += 1

    def report(self):
        return {
            "finished": self._finished.total(),
            "finished_by_balancer": dict(sorted(self._finished.items())),
            "recovered": self._recovered,
            "tries_lost": dict(sorted(self._lost.items())),
            "slowest_try_seconds": round(self._slowest),
        }

    async def _play_once(self, number, name):
        chance = random.Random(f"{self._seed}/{number}")
        balancer = chance.choice(self._balancers)
        async with balancer.fleet.rollout({"first": name}) as rollout:
            checked = CheckedRollout(rollout, [name], self._tally)
            special = await tasks.play_task(checked, number, chance)
        self._finished[balancer.name] += 1
        if special:
            self._tally.played[special.__name__] += 1
        if rollout.recoveries:
            self._recovered += 1
        elif special is not tasks.fork:  # A twin may have been built by replay.
            self.undisturbed.update(checked.entries[1:])
