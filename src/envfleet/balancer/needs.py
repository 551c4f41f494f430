"""What a rollout will need of its node, which a balancer must know before it chooses one."""

import asyncio
import itertools
import time
from typing import Any

from envfleet import faults, image_keys
from envfleet.balancer.node_link import NodeLink
from envfleet.balancer.nodes import NodeLinks
from envfleet.errors import FleetError
from envfleet.wire import room as rooms
from envfleet.wire.messages import BoxRequest, FindNeeds, Needs, NodeFacts, Room

_POLL = 0.25


class NeedsFinder:
    """Goes by what the last node to become ready has said of the environment, and asks a node where tasks differ."""

    def __init__(self, nodes: NodeLinks) -> None:
        self._nodes = nodes
        self._facts: NodeFacts | None = None
        self._known = asyncio.Event()
        # For each count of CPUs. A node that has gone still counts, since it may be replaced by its like.
        self._largest: dict[int, Room] = {}
        self._turns = itertools.count()

    def note(self, node: NodeLink) -> None:
        """Take in what a node has said."""
        facts, room = node.health.facts, node.health.reported_room
        if facts is not self._facts and facts is not None and facts.state == "ready":
            self._facts = facts
            self._known.set()
        if (largest := self._largest.get(room.most_cpus)) is None or room.most_memory > largest.most_memory:
            self._largest[room.most_cpus] = room

    def is_light(self, box: BoxRequest | None) -> bool:
        """Whether a rollout that asks for this is known to need nothing but a slot."""
        return box is None and self._facts is not None and not (self._facts.images or self._facts.needs_vary)

    def is_specs_image(self, key: str) -> bool:
        """Whether this is the key of the spec's own `image`."""
        return self._facts is not None and key in self._facts.images

    async def find(self, task: Any, box: BoxRequest | None, deadline: float) -> Needs:
        """Raises TimeoutError if no node is ready by the `deadline`, and a fault if none could take the rollout."""
        if self._facts is None:
            await asyncio.wait_for(self._known.wait(), deadline - time.monotonic())
            assert self._facts is not None
        if self.is_light(box):
            return rooms.NO_NEEDS
        box = box or BoxRequest()
        if box.image:
            image_keys.check(box.image)
        if self._facts.shares_servers:
            raise rooms.no_box_of_its_own()
        if self._facts.needs_vary:
            needs = await self._ask(FindNeeds(task, box), deadline)
        else:
            needs = Needs((box.image,) if box.image else self._facts.images, box.cpus or 0, box.memory or 0)
        if not any(rooms.could_fit(room, needs) for room in self._largest.values()):
            raise rooms.too_large(needs, [room for room in self._largest.values() if room.most_cpus])
        return needs

    async def _ask(self, request: FindNeeds, deadline: float) -> Needs:
        while True:
            if ready := [node for node in self._nodes.all if node.health.state == "ready"]:
                try:
                    return await ready[next(self._turns) % len(ready)].ask(request)
                except FleetError as error:
                    if not faults.of(error).recoverable:
                        raise
            if time.monotonic() >= deadline:
                raise TimeoutError
            await asyncio.sleep(_POLL)
