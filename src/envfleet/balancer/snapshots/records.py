"""What a balancer stores of a rollout besides its entries, so that it can go on with it after a restart."""

from msgspec import Struct

from envfleet.wire import messages


class Opening(Struct, frozen=True):
    """How a rollout was opened under `name`, and what its owner was told. Its id stays `opened.id` for good."""

    name: str
    request: messages.Open
    opened: messages.Opened


class Progress(Struct, frozen=True):
    """The `attempt` that now plays a rollout, and the `version` of that attempt's snapshot which is stored.

    `unsaved` says why the stored snapshot is behind a reply that has been passed on. It is then never restored.
    """

    attempt: str
    node: str
    version: int = 0
    recoveries: int = 0
    unsaved: str = ""


class Stored(Struct):
    """What an earlier run of a balancer has left: its rollouts, and the names of `copies` whose twins never opened."""

    rollouts: list[tuple[Opening, Progress]] = []
    copies: list[str] = []
