"""Which waiting rollout gets a slot on which node. Pure: no clock and no I/O."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Generic, TypeVar

from envfleet.wire import room as rooms
from envfleet.wire.messages import Needs, Room
from envfleet.wire.room import NO_NEEDS

MAX_PASSED = 64  # How many rollouts that do not fit may be passed by those behind them.

Node = TypeVar("Node", bound=Hashable)
_Rank = tuple[bool, int]  # Whether a node is free of pressure, and its free slots.


class Placement(Generic[Node]):
    """Clients take turns, each in its own order of arrival.

    Of the nodes that a rollout fits on, those under pressure go last. Then the one with the most `readiness` for the
    rollout's images goes first, and then the one with the most free slots.

    A rollout that fits nowhere has the roomiest node kept for it, or smaller ones would take each bit of memory that
    comes free. They may pass it on the other nodes.
    """

    def __init__(self, readiness: Callable[[Node, Needs], int | None]) -> None:
        """A node whose `readiness` is None does not get the rollout."""
        self._readiness = readiness
        self._has_kept = False
        self._ranks: dict[Node, _Rank] = {}
        self._rooms: dict[Node, Room] = {}
        self._by_rank: dict[_Rank, dict[Node, None]] = {}
        self._queues: OrderedDict[Hashable, OrderedDict[str, Needs]] = OrderedDict()
        self._clients: dict[str, Hashable] = {}

    @property
    def waiting(self) -> int:
        """How many rollouts are queued."""
        return len(self._clients)

    @property
    def short_of_memory(self) -> bool:
        """After `assign`: whether a queued rollout could have a slot, but for the memory that it needs."""
        return self._has_kept and bool(self._clients)

    def offer(self, node: Node, free: int, room: Room, *, under_pressure: bool = False) -> None:
        """Set how many slots a node has free, and its room."""
        if before := self._ranks.pop(node, None):
            peers = self._by_rank[before]
            del peers[node], self._rooms[node]
            if not peers:
                del self._by_rank[before]
        if free > 0:
            rank = self._ranks[node] = not under_pressure, free
            self._by_rank.setdefault(rank, {})[node] = None
            self._rooms[node] = room

    def take(self, needs: Needs, kept: Collection[Node] = ()) -> Node | None:
        """Book a slot for a rollout, on a node that is not `kept` for another, and give that node."""
        if not self._by_rank or (node := self._choose(needs, kept)) is None:
            return None
        at_ease, free = self._ranks[node]
        self.offer(node, free - 1, rooms.after(self._rooms[node], needs), under_pressure=not at_ease)
        return node

    def enqueue(self, rollout: str, client: Hashable, needs: Needs, *, first: bool = False) -> None:
        """Queue a rollout behind its client's others, or with `first` ahead of everyone."""
        self._clients[rollout] = client
        queue = self._queues.setdefault(client, OrderedDict())
        queue[rollout] = needs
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
        grants: list[tuple[str, Node]] = []
        passed: list[tuple[str, Hashable, Needs]] = []
        kept: set[Node] = set()
        unfit: set[tuple[float, int, bool]] = set()  # Each size is tried once, and has one node kept for it.
        while self._queues and len(kept) < len(self._ranks) and len(passed) < MAX_PASSED:
            rollout, client, needs = self._pop()
            size = needs.cpus, needs.memory, rooms.is_counted_ahead(needs)
            if size not in unfit and (node := self.take(needs, kept)) is not None:
                grants.append((rollout, node))
                continue
            passed.append((rollout, client, needs))
            if size not in unfit and (node := self._roomiest(needs, kept)) is not None:
                unfit.add(size)
                kept.add(node)
        self._has_kept = bool(kept)
        for rollout, client, needs in reversed(passed):
            self.enqueue(rollout, client, needs, first=True)
        return grants

    def _pop(self) -> tuple[str, Hashable, Needs]:
        """Take the next rollout of the client whose turn it is."""
        client, queue = next(iter(self._queues.items()))
        self._queues.move_to_end(client)
        rollout, needs = next(iter(queue.items()))
        self.withdraw(rollout)
        return rollout, client, needs

    def _choose(self, needs: Needs, kept: Collection[Node]) -> Node | None:
        def rank(node: Node) -> tuple[bool, int, int]:
            at_ease, free = self._ranks[node]
            return at_ease, self._readiness(node, needs) or 0, free

        if needs is NO_NEEDS:  # Light rollouts come by the thousand a second, so they are spared the search.
            # Among equals the last to be used, whose memory is still in the processor's caches.
            node = next(reversed(self._by_rank[max(self._by_rank)]))
            if node not in kept and rooms.fits(self._rooms[node], needs):
                return node
        fitting = (node for node in self._suitable(needs, kept) if rooms.fits(self._rooms[node], needs))
        return max(fitting, key=rank, default=None)

    def _roomiest(self, needs: Needs, kept: Collection[Node]) -> Node | None:
        """The node that is nearest to fitting a rollout."""
        return max(self._suitable(needs, kept), key=lambda node: self._rooms[node].memory, default=None)

    def _suitable(self, needs: Needs, kept: Collection[Node]) -> list[Node]:
        """The nodes with a free slot that would take a rollout if they had the memory."""
        large_enough = (node for node, room in self._rooms.items() if node not in kept and rooms.could_fit(room, needs))
        return [node for node in large_enough if self._readiness(node, needs) is not None]
