"""The real controller in simulated time, over a cloud, a balancer and a disk of its own.

The machines bill by rules that owe nothing to the ledger.
"""

import asyncio
import math
import selectors
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from envfleet import LaunchError, RolloutLost
from envfleet.controller import offer_choice
from envfleet.controller.commands import Apply, Scale
from envfleet.controller.loop import Controller
from envfleet.controller.providers.base import MACHINE_UP, Offer, Provider
from envfleet.controller.record import FleetRecord
from envfleet.spec import Spec
from envfleet.wire import messages
from envfleet.wire.status import FleetStatus, NodeStatus, ProcessStatus

STEP = 10


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop that skips its waits."""

    def __init__(self, now):
        self.now = now
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)
        self._clock_resolution = 1e-6

    def time(self):
        return self.now

    def _skip(self, seconds):
        self.now += seconds
        return []


@dataclass
class Host:
    """A rented machine and its agent."""

    offer: Offer
    born: float
    deadline: float
    ended: float = math.inf  # When its agent did.
    removed: float = math.inf
    draining: bool = False
    frozen: bool = False
    busy: int = 0
    used: float = 0.0
    revision: object = None
    idle_timeout: float = math.inf
    reloads: int = 0


class RecordInMemory(FleetRecord, dict=True):
    """A record whose disk is always there, and may be full."""

    disk_full = False
    on_disk = True

    def save(self):
        if self.disk_full:
            raise OSError(28, "No space left on device")

    def archive(self):
        self.archived = True


class Commands(dict):
    """The queue of commands, by serial."""

    def waiting(self):
        return list(self.values())

    def discard(self, serial):
        del self[serial]


class Cloud(Provider):
    """The world's machines, as the controller gets them."""

    rents, parallel = True, 4

    def __init__(self, world):
        super().__init__(world.spec, "secret", Path("."))
        self.world = world

    async def launch(self, machine, deadline, report):
        world = self.world
        world.need_network()
        world.tried.append(machine.offer)
        if machine.offer in world.no_capacity:
            raise LaunchError("No capacity.", reason=world.shortage)
        if machine.offer in world.broken_offers:
            await asyncio.sleep(STEP)
            raise LaunchError("It failed, for no known cause.")
        host = world.hosts[machine.id] = Host(machine.offer, world.now, deadline, revision=self.spec.envs)
        host.idle_timeout, machine.url = self.spec.idle_timeout, "https://192.0.2.1:8700"
        await self._work("launch", world.launch_seconds // 2)
        report(MACHINE_UP)
        await self._work("launch", world.launch_seconds // 2)
        if machine.id in world.failing:
            raise LaunchError("It failed.", reason=world.failing[machine.id])
        if world.broken:
            raise LaunchError("setup.sh failed.", reason="build")

    async def _work(self, kind, seconds):
        world = self.world
        world.at_work[kind] += 1
        world.most_at_work[kind] = max(world.most_at_work[kind], world.at_work[kind])
        try:
            await asyncio.sleep(seconds)
        finally:
            world.at_work[kind] -= 1

    async def failure(self, machine):
        self.world.need_network()
        await self._work("probe", self.world.answer_seconds)
        if machine.id in self.world.gave_up:
            raise LaunchError("Its agent ended.", reason="build")
        return "It is gone." if self.world.hosts[machine.id].ended <= self.world.now else None

    async def remove(self, machine):
        world = self.world
        world.need_network()
        world.removals.append(machine.id)
        await self._work("remove", world.answer_seconds)
        if machine.id in world.undeletable:
            raise LaunchError("The delete was ignored.")
        if host := world.hosts.get(machine.id):
            host.ended, host.removed = min(host.ended, world.now), min(host.removed, world.now)

    async def update(self, machine):
        await asyncio.sleep(STEP)

    async def logs(self, machine):
        return ""


class Balancer:
    """What the controller sees of the world through its balancer."""

    running = True

    def __init__(self, world):
        self.world = world

    async def keep_running(self, tell):
        pass

    async def exchange(self, wanted):
        world, listed = self.world, {node.id for node in wanted.nodes}
        world.ending_soon = wanted.ending_soon
        nodes = [node for node in world.statuses if node.id in listed]
        busy, waiting = sum(node.busy for node in nodes), 0 if world.network_down else world.waiting
        status = FleetStatus(
            name="demo", url="", slots=0, busy=busy, waiting=waiting, balancer=ProcessStatus(1), nodes=nodes
        )
        status.short_of_memory = world.short_of_memory
        return status

    async def ask_node(self, node, request, timeout=30):
        world, host = self.world, self.world.hosts[node]
        world.need_network()
        if host.frozen or host.ended <= world.now:
            raise LaunchError("It does not answer.")
        if isinstance(request, messages.Drain):
            host.draining = True
        elif isinstance(request, messages.Extend):
            host.deadline, host.idle_timeout = request.deadline, request.limits.idle_timeout
        elif world.cloud.spec.envs.get("BREAKS") == node:
            raise LaunchError("Bad import.", reason="build")
        else:
            host.revision, host.reloads = world.cloud.spec.envs, host.reloads + 1
            if host.revision.get("REPLY_LOST") == node:
                raise RolloutLost("The link broke.", reason="node_lost")

    async def close(self):
        pass


class World:
    """One fleet, with what a test can do to it. Each test's fixture closes it."""

    def __init__(self, offers=None, **keys):
        self.spec = Spec(name="demo", env=Path("."), provider="skypilot", **keys)
        usable = offer_choice.usable(offers or [Offer(2.0)], self.spec.budget)
        self.loop, self.cloud, self.commands = SimulatedLoop(1e6), Cloud(self), Commands()
        self.record = RecordInMemory("demo", self.spec.model_dump(mode="json"), self.now, usable, Cloud.shutdown)
        self.hosts, self.statuses, self.removals = {}, [], []
        self.demand = self.waiting = self.serial = 0
        self.fits, self.short_of_memory = self.spec.slots_per_node, False
        self.no_capacity, self.undeletable = set(), set()
        self.shortage = "capacity"  # The reason given for an offer with no capacity.
        self.failing, self.gave_up = {}, set()  # Why each of these launches fails, and the agents that have exited.
        self.refusing = {}  # The reason that each of these agents gives for its failure to start.
        self.launch_seconds, self.answer_seconds = STEP, 0
        self.broken_offers = set()
        self.tried, self.ending_soon = [], []
        self.at_work, self.most_at_work = Counter(), Counter()
        self.broken = self.blocked = self.network_down = False
        self.hears_endings = False  # A node that ends itself shows as draining for a moment.
        self._running = None
        self.restart_controller()

    @property
    def now(self):
        return self.loop.now

    def restart_controller(self):
        self.kill_controller()
        if self.record.phase != "ended":
            self.controller = Controller(self.record, self.cloud, Balancer(self), self.commands, self.loop.time, STEP)
            self._running = self.loop.create_task(self.controller.run())

    def kill_controller(self):
        """Any error that a task has met is raised here, so that no bug of the controller's goes unseen."""
        running, self._running = self._running, None
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        if running is not None and not running.cancelled() and not isinstance(running.exception(), LaunchError):
            running.result()

    def close(self):
        self.kill_controller()
        self.loop.close()

    def need_network(self):
        if self.network_down:
            raise LaunchError("The network is unreachable.")

    def scale(self, size):
        self.serial += 1
        self.commands[self.serial] = Scale(self.serial, size)
        return self.serial

    def apply(self, **changes):
        self.serial += 1
        self.commands[self.serial] = Apply(self.serial, self.spec.model_dump(mode="json") | changes)
        return self.serial

    def preempt(self, name):
        self.hosts[name].ended = self.hosts[name].removed = self.now

    def serving(self):
        return [node.id for node in self.record.within("serving")]

    def bill(self):
        return sum(h.offer.hourly_usd * (min(self.now, self._end(h)) - h.born) for h in self.hosts.values()) / 3600

    def billing(self):
        return [host for host in self.hosts.values() if self._end(host) > self.now]

    def run(self, seconds):
        for _ in range(seconds // STEP):
            self._advance_hosts()
            self.loop.run_until_complete(asyncio.sleep(STEP))
        return self

    def stall_controller(self, seconds):
        """Let time pass for the machines alone. What the controller sees next is still from before."""
        seen = self.statuses
        for _ in range(seconds // STEP):
            self.loop.now += STEP
            self._advance_hosts()
        self.statuses = seen
        self.loop.run_until_complete(asyncio.sleep(STEP))
        return self

    def _end(self, host):
        return min(host.removed, min(host.ended, host.deadline) + Cloud.shutdown)

    def _advance_hosts(self):
        self.waiting, self.statuses = self.demand, []
        for name, host in self.hosts.items():
            if host.busy or self.now <= host.born + Cloud.boot:
                host.used = self.now
            if self.now >= min(host.deadline, host.used + host.idle_timeout) or (host.draining and not host.busy):
                host.ended = min(host.ended, self.now)
            state = "starting" if self.now < host.born + Cloud.boot else "draining" if host.draining else "ready"
            if host.ended <= self.now or host.frozen or self.blocked or self.network_down:
                state = "draining" if self.hears_endings and host.ended == self.now else "unreachable"
            room = {"ready": self.fits, "draining": max(0, host.busy - 1)}.get(state, 0)
            host.busy = min(self.waiting, room)
            self.waiting -= host.busy
            self.statuses.append(NodeStatus(id=name, state=state, busy=host.busy, slots=4, fits=self.fits))
            if state == "ready" and name in self.refusing:
                self.statuses[-1] = NodeStatus(id=name, state="failed", error="No.", reason=self.refusing[name])
