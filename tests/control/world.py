"""Stands where the controller's I/O does, in simulated time. Its machines bill by rules of their own."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from envfleet import LaunchError
from envfleet.controller import offer_choice
from envfleet.controller.providers.base import Offer
from envfleet.controller.record import REACHABLE, FleetRecord
from envfleet.controller.steering import Steering
from envfleet.spec import Spec

CLOUD = SimpleNamespace(rents=True, grows=True, parallel=4, boot=120.0, shutdown=180.0, patience=600.0)
STEP = 10


@dataclass
class Host:
    offer: Offer
    born: float
    deadline: float
    ended: float = math.inf  # When its agent did.
    removed: float = math.inf
    draining: bool = False
    frozen: bool = False
    busy: int = 0
    used: float = 0.0


class World:
    def __init__(self, offers=None, **keys):
        self.spec = Spec(name="demo", env=Path("."), provider="skypilot", **keys)
        self.now = 1e6
        usable = offer_choice.usable(offers or [Offer(2.0)], self.spec.budget)
        self.record = FleetRecord("demo", self.spec.model_dump(mode="json"), self.now, usable, CLOUD.shutdown)
        self.hosts, self.dry, self.broken, self.demand, self.blocked = {}, set(), False, 0, False
        self.hears_farewells = False  # A node that ends itself shows as draining for a moment.
        self.restart_controller()

    def restart_controller(self):
        self.steering = Steering(self.record, CLOUD, self.now)

    def kill_controller(self):
        self.steering = None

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
            self.now += STEP
            status = self._status()
            if self.steering and self.record.phase != "ended":
                self.steering.observe(status, self.now)
                self.steering.step(self.now)
                self._do_chores()
        return self

    def _end(self, host):
        return min(host.removed, min(host.ended, host.deadline) + CLOUD.shutdown)

    def _status(self):
        left, views = self.demand, []
        for name, host in self.hosts.items():
            if host.busy or self.now <= host.born + CLOUD.boot:
                host.used = self.now
            if self.now >= min(host.deadline, host.used + self.spec.idle_timeout) or (host.draining and not host.busy):
                host.ended = min(host.ended, self.now)
            state = "starting" if self.now < host.born + CLOUD.boot else "draining" if host.draining else "ready"
            if host.ended <= self.now or host.frozen or self.blocked:
                state = "draining" if self.hears_farewells and host.ended == self.now else "unreachable"
            room = {"ready": self.spec.slots_per_node, "draining": max(0, host.busy - 1)}.get(state, 0)
            host.busy = min(left, room)
            left -= host.busy
            views.append({"id": name, "state": state, "busy": host.busy, "slots": 4, "opened": 0, "busy_seconds": 0})
        listed = {node.id for node in self.record.within(*REACHABLE)}
        return {"busy": self.demand - left, "waiting": left, "nodes": [view for view in views if view["id"] in listed]}

    def _do_chores(self):
        steering, record = self.steering, self.record
        ending = record.phase == "ending"
        for chore, node in [("remove", node) for node in record.nodes] if ending else steering.chores():
            host, watch = self.hosts.get(node.id), steering.watches[node.id]
            if chore == "launch" and node.phase == "queued":
                node.shift.started, watch.deadline = self.now, node.shift.deadline
                steering.move(node, "starting")
                if node.machine.offer in self.dry:
                    steering.lose(node, LaunchError("No capacity.", reason="capacity"), self.now)
                    record.retire(node, self.now)
                    continue
                self.hosts[node.id] = Host(node.machine.offer, self.now, node.shift.deadline)
                node.machine.url = "https://192.0.2.1:8700"
                if self.broken:
                    steering.lose(node, LaunchError("setup.sh failed."), self.now)
            elif chore == "probe" and host.ended <= self.now:
                steering.lose(node, LaunchError("It is gone."), self.now)
            elif chore == "drain":
                host.draining = watch.told_to_drain = True
            elif chore == "extend":
                host.deadline = watch.deadline = node.shift.deadline
            elif chore == "remove":
                if host:
                    host.ended, host.removed = min(host.ended, self.now), min(host.removed, self.now)
                record.retire(node, self.now)
        if ending:
            record.phase = "ended"
