"""Runs a request once, however often it is sent: a repeat gets the first one's reply."""

from collections import OrderedDict
from functools import partial

from envfleet.errors import LimitExceeded, RolloutLost
from envfleet.wire.entries import MAX_KEPT_REPLIES, MAX_KEPT_REPLY, KeptReply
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

    __slots__ = ("_known", "_large", "_large_replies", "finished")

    def __init__(self, large_replies: LargeReplies) -> None:
        self._known: dict[str, list[Respond] | tuple[bool, bytes] | None] = {}
        self._large_replies = large_replies
        self._large: list[str] = []
        self.finished: list[str] = []  # Keys, in the order of their replies.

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

    def for_snapshot(self, start: int) -> list[KeptReply]:
        """The replies from this place in `finished` on. Only the latest have their bodies, and only if small."""
        kept = []
        for place, key in enumerate(self.finished[start:], start):
            known = self._known.get(key)
            ok, body = known if isinstance(known, tuple) else (False, None)
            is_recent = place >= len(self.finished) - MAX_KEPT_REPLIES
            kept.append(KeptReply(key, ok, body if is_recent and len(body or b"") <= MAX_KEPT_REPLY else None))
        return kept

    def inherit(self, replies: list[KeptReply]) -> None:
        """Take these requests to have run here, in place of all that have."""
        self.finished = [reply.key for reply in replies]
        for reply in replies:
            self._known.setdefault(reply.key, None if reply.body is None else (reply.ok, reply.body))

    def clear(self) -> None:
        """Drop all replies, since the rollout is gone."""
        for key in self._large:
            self._large_replies.total -= self._large_replies.sizes.pop((self, key), 0)
        self._known.clear()

    def _settle(self, key: str, waiting: list[Respond], ok: bool, body: bytes) -> None:
        if key in self._known:
            self._known[key] = ok, body
            self.finished.append(key)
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
