"""Which waiting rollout gets a slot on which node. Pure: no clock and no I/O."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)
_Rank = tuple[bool, int]  # Whether a node is free of pressure, and its free slots.


class Placement(Generic[Node]):
    """Clients take turns, each in its own order of arrival.

    The node with the most free slots goes first, and those under pressure go after all others.
    """

    def __init__(self) -> None:
        self._ranks: dict[Node, _Rank] = {}
        self._by_rank: dict[_Rank, dict[Node, None]] = {}
        self._queues: OrderedDict[Hashable, OrderedDict[str, None]] = OrderedDict()
        self._clients: dict[str, Hashable] = {}

    @property
    def waiting(self) -> int:
        """How many rollouts are queued."""
        return len(self._clients)

    def offer(self, node: Node, free: int, *, under_pressure: bool = False) -> None:
        """Set how many slots a node has free."""
        if before := self._ranks.pop(node, None):
            peers = self._by_rank[before]
            del peers[node]
            if not peers:
                del self._by_rank[before]
        if free > 0:
            rank = self._ranks[node] = not under_pressure, free
            self._by_rank.setdefault(rank, {})[node] = None

    def take(self) -> Node | None:
        """Book a slot for a rollout that need not queue, and give its node."""
        if not self._by_rank:
            return None
        at_ease, free = best = max(self._by_rank)
        # Among equals the last to be used, whose memory is still in the processor's caches.
        node = next(reversed(self._by_rank[best]))
        self.offer(node, free - 1, under_pressure=not at_ease)
        return node

    def enqueue(self, rollout: str, client: Hashable, *, first: bool = False) -> None:
        """Queue a rollout behind its client's others, or with `first` ahead of everyone."""
        self._clients[rollout] = client
        queue = self._queues.setdefault(client, OrderedDict())
        queue[rollout] = None
        if first:
            queue.move_to_end(rollout, last=False)
            self._queues.move_to_end(client, last=False)

    def withdraw(self, rollout: str) -> bool:
        """Take a rollout out of the queue, and say whether it was in it."""
        if rollout not in self._clients:
            return False
        client = self._clients.pop(rollout)
        del self._queues[client][rollout]
        if not self._queues[client]:
            del self._queues[client]
        return True

    def assign(self) -> list[tuple[str, Node]]:
        """Book a slot for each waiting rollout that can have one, and give them with their nodes."""
        grants = []
        while self._queues and (node := self.take()) is not None:
            client, queue = next(iter(self._queues.items()))
            self._queues.move_to_end(client)
            rollout = next(iter(queue))
            self.withdraw(rollout)
            grants.append((rollout, node))
        return grants
