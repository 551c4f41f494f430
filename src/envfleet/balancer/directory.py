"""Which node a rollout's id leads to. Pure."""

from collections import OrderedDict
from typing import Generic, TypeVar

from envfleet.errors import FleetError
from envfleet.wire import ids
from envfleet.wire.messages import Alias

MAX_ALIASES = 100_000
MAX_ENDED_NODES = 10_000

Node = TypeVar("Node")


class Directory(Generic[Node]):
    """The tag of each node, why those that are gone went, and the names that stand for ids."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._ended: OrderedDict[str, FleetError] = OrderedDict()
        self._aliases: OrderedDict[str, Alias] = OrderedDict()

    def add(self, tag: str, node: Node) -> bool:
        """Send ids with this tag to this node. False if they already go to another, which is then the same agent."""
        self._ended.pop(tag, None)
        return self._nodes.setdefault(tag, node) is node

    def remove(self, tag: str, node: Node, error: FleetError) -> None:
        """Answer ids with this tag with an error from now on."""
        if self._nodes.get(tag) is node:
            del self._nodes[tag]
            self._ended[tag] = error
            if len(self._ended) > MAX_ENDED_NODES:
                self._ended.popitem(last=False)

    def learn(self, alias: Alias) -> None:
        """Note a name. A node that returns may still tell of an earlier try."""
        known = self._aliases.get(alias.name)
        if known is None or known.retries <= alias.retries:
            self._aliases[alias.name] = alias
        if len(self._aliases) > MAX_ALIASES:
            self._aliases.popitem(last=False)

    def alias(self, name: str) -> Alias | None:
        """What a name stands for. Those that are in use are the last to be forgotten."""
        if name in self._aliases:
            self._aliases.move_to_end(name)
        return self._aliases.get(name)

    def id_of(self, rollout: str) -> str:
        """The id that an alias stands for. An id stands for itself."""
        alias = self.alias(rollout) if self._aliases else None
        return rollout if alias is None else alias.rollout

    def node_of(self, rollout_id: str) -> Node | FleetError | None:
        """The rollout's node, or why that is gone, or None if it is not known."""
        tag = ids.tag_of(rollout_id)
        return self._nodes.get(tag) or self._ended.get(tag)
