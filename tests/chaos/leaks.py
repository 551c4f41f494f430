"""What a fleet still holds when it should hold nothing."""

import asyncio
import contextlib
import os
import sys

from chaos.deployment import LEASE_SECONDS, SLOTS
from chaos.ledger.environment import ENDLESS_CHILD
from chaos.processes import command_of, descendants
from envfleet import FleetError
from envfleet.isolation.network import maker
from support import eventually


class LeakCheck:
    """Compares the fleet's slots, processes and workspaces after the faults with those it had before them."""

    def __init__(self, deployment):
        self._deployment = deployment
        self._processes_when_full = 0

    async def measure_healthy_fleet(self):
        async with self._every_slot_held(self._deployment.first) as held:
            self._processes_when_full = len(self._node_processes())
            assert held == SLOTS, f"Only {held} of {SLOTS} slots could be held before any fault."
            assert self._workspaces() >= SLOTS, "The workspaces are not where this check looks for them."

    async def after_faults(self):
        """Call it with no rollout open."""
        slots = 0
        for balancer in self._deployment.balancers:
            await settle(self._idle)
            async with self._every_slot_held(balancer) as held:
                slots = max(slots, SLOTS - held + (await balancer.fleet.status())["waiting"])

        async def clean():
            return not await self._surplus_processes() and not self._workspaces()

        await settle(clean)
        if await self._surplus_processes():
            for process in self._processes():
                print("Left running:", process.pid, str(command_of(process))[:200], file=sys.stderr)
        return {
            "leaked_slots": slots,
            "leaked_processes": await self._surplus_processes(),
            "leaked_workspaces": self._workspaces(),
        }

    async def after_down(self):
        await settle(lambda: not self._processes())
        return {"processes_after_down": [" ".join(command_of(process)) for process in self._processes()]}

    @contextlib.asynccontextmanager
    async def _every_slot_held(self, balancer):
        """Gives how many slots can really be held at once, whatever the status says."""

        async def hold():
            with contextlib.suppress(FleetError):
                return await balancer.fleet.rollout({"first": "fill"}, wait=2 * LEASE_SECONDS)

        held = [rollout for rollout in await asyncio.gather(*(hold() for _ in range(SLOTS))) if rollout]
        yield len(held)
        await asyncio.gather(*(rollout.close() for rollout in held))

    async def _idle(self):
        statuses = [await balancer.fleet.status() for balancer in self._deployment.balancers]
        return all((status["slots"], status["busy"], status["waiting"]) == (SLOTS, 0, 0) for status in statuses)

    async def _surplus_processes(self):
        """Processes that belong to no server, children of rollouts, and any more than a full fleet needs."""
        deployment = self._deployment
        known = {await deployment.pid_of("controller"), await deployment.pid_of("balancer")}
        known.add(deployment.second_server.pid)
        everyone, on_nodes = self._processes(), self._node_processes()
        known.update(process.pid for process in on_nodes)
        strays = [process for process in everyone if process.pid not in known or command_of(process) == ENDLESS_CHILD]
        needed = self._processes_when_full + sum(map(_has_run_an_image, deployment.cloud.agents.values()))
        return len(strays) + max(len(on_nodes) - needed, 0)

    def _processes(self):
        holders = {host.holder.pid for host in self._deployment.network.hosts}
        ours = holders.union(self._deployment.helpers)
        return [process for process in descendants() if process.pid not in ours]

    def _node_processes(self):
        return [process for agent in self._deployment.cloud.agents.values() for process in agent.family()]

    def _workspaces(self):
        cloud = self._deployment.cloud
        return sum("ledger" in files for host in cloud.hosts for _, _, files in os.walk(cloud.folder_of(host)))


def _has_run_an_image(agent):
    """A node then keeps a second process that makes networks, for image boxes."""
    return sum(maker.__file__ in command_of(process) for process in agent.family()) > 1


async def settle(condition):
    """Wait for as long as an abandoned lease can last. What is left after that is counted, not raised."""
    with contextlib.suppress(AssertionError):
        await eventually(condition, timeout=2 * LEASE_SECONDS)
