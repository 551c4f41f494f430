"""Runs a request once, however often it is sent: a repeat gets the first one's reply."""

from collections import OrderedDict
from functools import partial

from envfleet.errors import LimitExceeded, RolloutLost
from envfleet.wire.protocol import Respond

MAX_REQUESTS = 100_000
MAX_KEPT_BYTES = 256 * 2**20
_SMALL = 2048


class LargeReplies:
    """The sizes of a whole node's large replies, oldest first. Past a total, the oldest are dropped."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[tuple[Replies, str], int] = OrderedDict()
        self.total = 0


class Replies:
    """One rollout's requests by key. Each holds those who wait for it, or its reply, or None if that was dropped."""

    __slots__ = ("_known", "_large", "_large_replies")

    def __init__(self, large_replies: LargeReplies) -> None:
        self._known: dict[str, list[Respond] | tuple[bool, bytes] | None] = {}
        self._large_replies = large_replies
        self._large: list[str] = []

    def first(self, key: str, respond: Respond) -> Respond | None:
        """For a new request, give what to answer it with. A repeat gets None, and is answered from here."""
        if key not in self._known:
            if len(self._known) >= MAX_REQUESTS:
                raise LimitExceeded(f"A rollout takes at most {MAX_REQUESTS:,} requests.", reason="requests")
            waiting = self._known[key] = [respond]
            return partial(self._settle, key, waiting)
        known = self._known[key]
        if known is None:
            raise RolloutLost("The request ran, but its reply is no longer kept.", reason="reply_dropped")
        if isinstance(known, list):
            known.append(respond)
        else:
            respond(*known)
        return None

    def clear(self) -> None:
        """Drop all replies, since the rollout is gone."""
        for key in self._large:
            self._large_replies.total -= self._large_replies.sizes.pop((self, key), 0)
        self._known.clear()

    def _settle(self, key: str, waiting: list[Respond], ok: bool, body: bytes) -> None:
        if key in self._known:
            self._known[key] = ok, body
            if len(body) > _SMALL:
                self._keep_large(key, len(body))
        for respond in waiting:
            respond(ok, body)

    def _keep_large(self, key: str, size: int) -> None:
        large_replies = self._large_replies
        self._large.append(key)
        large_replies.sizes[self, key] = size
        large_replies.total += size
        while large_replies.total > MAX_KEPT_BYTES:
            (owner, oldest), freed = large_replies.sizes.popitem(last=False)
            owner._known[oldest] = None
            large_replies.total -= freed
