"""Which fault strikes next, where, and for how long."""

import asyncio
import itertools
import random
import sys
import time
import traceback
from collections import Counter

from chaos.bystanders import Bystanders
from chaos.faults import FAULTS, LONG_SECONDS, MAY_BE_LONG, Strike, needs_alone

AT_ONCE = 3
_LONG_ROUND_EVERY = 3


def schedule(seed, longest):
    """Yields (fault, seconds, index of a balancer) for ever, in shuffled rounds that hold every fault once.

    In the first round and every third after it, each fault that may be long is. The balancers take turns by round.
    """
    chance = random.Random(seed)
    for number in itertools.count():
        for fault in chance.sample(FAULTS, len(FAULTS)):
            if fault in MAY_BE_LONG and number % _LONG_ROUND_EVERY == 0:
                seconds = chance.uniform(LONG_SECONDS, longest)
            elif fault in MAY_BE_LONG:
                seconds = chance.uniform(0.2, chance.choice([3, longest / 3]))
            else:
                seconds = chance.uniform(0.2, 2)
            yield fault, seconds, (number + FAULTS.index(fault)) % 2


class Storm:
    """Runs the scheduled faults, a few at once, each with a host to itself until both balancers have its node back."""

    def __init__(self, deployment, tally, seed, longest):
        self._deployment, self._tally = deployment, tally
        self._schedule = schedule(seed, longest)
        self._chance = random.Random(seed)
        self._bystanders = Bystanders(tally)
        self._under_way = {}  # By host, what else the fault there needs alone.
        self._one_ended = asyncio.Event()
        self._struck, self._struck_long = Counter(), Counter()
        self._failed = False

    async def reserve(self):
        """Wait until the next fault has room. Returns it and its `Strike`, to be given to `run`."""
        fault, seconds, index = next(self._schedule)
        balancer = self._deployment.balancers[index]
        needs = needs_alone(fault, balancer)
        while len(self._under_way) >= AT_ONCE or any(needs & taken for taken in self._under_way.values()):
            self._one_ended.clear()
            await self._one_ended.wait()
        chance = random.Random(self._chance.random())
        host = chance.choice([host for host in self._deployment.cloud.hosts if host not in self._under_way])
        self._under_way[host] = needs
        return fault, Strike(self._deployment, self._bystanders, host, balancer, seconds, chance)

    async def run(self, fault, strike):
        """Once the fleet has failed to get over a fault, later ones are skipped, since each would wait in vain."""
        try:
            if not self._failed:
                await self._run(fault, strike)
        except Exception as error:
            self._failed = True
            traceback.print_exc()
            self._tally.fail("failed_faults", f"{fault.__name__} on {strike.host.name}: {error!r}")
        finally:
            del self._under_way[strike.host]
            self._one_ended.set()

    def report(self):
        return {"faults": dict(sorted(self._struck.items())), "long_faults": dict(sorted(self._struck_long.items()))}

    async def _run(self, fault, strike):
        await self._deployment.wait_until_serving(strike.host)
        what = f"{fault.__name__} ({strike.host.name}, {strike.balancer.name} balancer, {strike.seconds:.1f}s)"
        print(time.strftime("%X"), what, file=sys.stderr)
        await fault(strike)
        await self._deployment.wait_until_serving(strike.host)
        print(time.strftime("%X"), "  over:", what, file=sys.stderr)
        self._struck[fault.__name__] += 1
        if strike.seconds >= LONG_SECONDS:
            self._struck_long[fault.__name__] += 1
