"""The check that a fault between one balancer and a node costs the other balancer nothing."""

import asyncio
import contextlib
import itertools

from chaos.deployment import PATIENCE_SECONDS
from chaos.oracle import CheckedRollout
from envfleet import RolloutLost


class Bystanders:
    """Opens rollouts that a fault has no right to touch, and keeps them working while it lasts.

    A bystander runs on the fault's node, through the balancer that the fault spares. No other fault strikes that node
    meanwhile, and the faults that may strike its balancer are promised to lose nothing. So it must never be lost or
    replayed. The trainer's own rollouts cannot show this, since nobody knows which fault cost one of them.
    """

    def __init__(self, tally):
        self._tally = tally
        self._numbers = itertools.count(1)
        self._searching = asyncio.Lock()  # Two searches at once could each hold the slots that the other needs.

    @contextlib.asynccontextmanager
    async def working(self, balancer, node):
        """Keep a bystander on the node with this id until the block ends."""
        name, over = f"bystander{next(self._numbers)}", asyncio.Event()
        async with asyncio.TaskGroup() as background:
            async with self._searching, asyncio.timeout(PATIENCE_SECONDS):
                rollout, elsewhere = await _open_on(node, balancer.fleet, {"first": name})
            for other in elsewhere:
                background.create_task(other.close())
            work = background.create_task(self._work(CheckedRollout(rollout, [name], self._tally), over))
            yield
            over.set()
            loss = await asyncio.wait_for(work, PATIENCE_SECONDS)
        self._tally.played["bystanders"] += 1
        if loss:
            self._tally.fail("lost_to_other_balancer", f"{name}, on {node} by the {balancer.name} balancer: {loss}")

    async def _work(self, checked, over):
        """Make calls until the fault is over, and one more. Returns how the rollout was lost, or None."""
        async with checked.rollout as rollout:
            try:
                while not over.is_set():
                    await checked.enter("during")
                    await asyncio.sleep(0.5)
                await checked.enter("afterwards")
            except RolloutLost as error:
                return repr(error)
            return "it was lost, and rebuilt by replay" if rollout.recoveries else None


async def _open_on(node, fleet, task):
    """A client cannot choose its node, so open rollouts until one lands there. Returns it, and the others."""
    elsewhere = []
    while True:
        with contextlib.suppress(RolloutLost):
            rollout = await fleet.rollout(task)
            if rollout.node == node:
                return rollout, elsewhere
            elsewhere.append(rollout)
