"""Forks of followed rollouts. A twin begins with a copy of its origin's snapshot, whether or not its process is one."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace

from envfleet import faults
from envfleet.balancer.snapshots.attempts import Attempts
from envfleet.balancer.snapshots.followed import Followed, Step
from envfleet.balancer.snapshots.records import Opening, Progress
from envfleet.balancer.snapshots.store import NotStored
from envfleet.errors import FleetError
from envfleet.system.tasks import background
from envfleet.wire import ids, messages
from envfleet.wire.dialer import Outgoing
from envfleet.wire.protocol import RENEWALS_PER_LEASE, Respond, pack, unpack
from envfleet.wire.serving import answer_later

MAX_TRIES = 3
COPY_WAITS = 120.0  # Seconds for which a copy from before a restart waits for its fork to be sent again.


class Forks:
    """The forks under way, by their twins' names. `follow` takes up a twin that is stored as it is."""

    def __init__(self, attempts: Attempts, follow: Callable[[Opening, Progress], Followed]) -> None:
        self._attempts, self._follow = attempts, follow
        self._waiting: dict[str, list[Respond]] = {}
        self._left_over: dict[str, asyncio.TimerHandle] = {}

    def take_left_over(self, names: list[str]) -> None:
        """The store has copies for these twins, which an earlier run of this balancer did not get to open."""
        for name in names:
            self._left_over[name] = asyncio.get_running_loop().call_later(COPY_WAITS, self._drop_left_over, name)

    def submit(self, origin: Followed, request: messages.Fork, sent: Outgoing) -> None:
        """Fork a rollout in its turn."""
        if request.name in self._waiting:
            self._waiting[request.name].append(sent.respond)
            return
        request = replace(request, sending=ids.new_name())
        send = partial(self._attempts.send, replace(sent, body=pack(request)))
        origin.submit(Step("alone", send, partial(self._forked, origin, request)))
        self._waiting[request.name] = [sent.respond]

    def _forked(self, origin: Followed, request: messages.Fork, ok: bool, body: bytes) -> None:
        """The node has copied the process, or could not. The origin's next request has not begun."""
        name = request.name
        if not ok:
            self._answer(name, ok, body)
            return
        forked, why_not, copying = unpack(body, messages.Forked), "", None
        if name in self._left_over:
            self._left_over.pop(name).cancel()
        elif forked.sending != request.sending:  # The node has answered from memory, and the origin may have gone on.
            why_not = "this fork was asked for before, and the state of that time is not stored"
        elif not (why_not := origin.progress.unsaved):
            copying = self._attempts.store.copy(origin.opening.name, name)
        twin = self._make_twin(origin.opening, name, forked, why_not, copying)
        answer_later(request, twin, partial(self._answer, name))

    def _answer(self, name: str, ok: bool, body: bytes) -> None:
        for respond in self._waiting.pop(name):
            respond(ok, body)

    async def _make_twin(
        self, origin: Opening, name: str, forked: messages.Forked, unsaved: str, copying: Awaitable[None] | None
    ) -> messages.Forked:
        """`unsaved` is why the store has no copy for it. Such a twin, if it has a process, is saved soon after."""
        store = self._attempts.store
        try:
            if copying is not None:
                await copying
        except NotStored as error:
            unsaved = str(error)
        if forked.twin is None and unsaved:
            return messages.Forked(why_not=f"{forked.why_not}, and it has no snapshot, since {unsaved}")
        try:
            twin = forked.twin or await self._restore_twin(origin, name)
        except FleetError as error:
            store.remove(name)
            if faults.of(error).ends_fleet or not faults.of(error).ends_rollout:
                raise
            # As a fault, this would be taken for the loss of the origin.
            return messages.Forked(why_not=f"{forked.why_not}, and restoring its snapshot failed: {error.message}")
        opening, progress = Opening(name, origin.request, twin), Progress(twin.id, twin.node, unsaved=unsaved)
        try:
            await store.note(opening, progress)
        except NotStored as error:
            progress = replace(progress, unsaved=str(error))
        self._follow(opening, progress)
        return messages.Forked(twin)

    async def _restore_twin(self, origin: Opening, name: str) -> messages.Opened:
        """Restore the copy on whichever node has a slot, as a rollout of its own."""
        attempts, tries = self._attempts, 0
        while True:
            # Not under `name`, which its origin's node has used up if it tried to copy the process.
            opened = await attempts.ask_for_slot(origin, ids.new_name()).opened()
            try:
                await self._renewing(opened, attempts.restore(name, opened.id, opened.id, recovered=False))
                return opened
            except FleetError as error:
                attempts.give_up(opened.id)
                if (tries := tries + 1) == MAX_TRIES or not faults.of(error).recoverable:
                    raise

    async def _renewing(self, opened: messages.Opened, work: Coroutine[Any, Any, None]) -> None:
        """Nobody else renews the lease of a twin that is not yet followed."""
        task = background(work)
        while not (await asyncio.wait([task], timeout=opened.lease_timeout / RENEWALS_PER_LEASE))[0]:
            self._attempts.nodes.renew([opened.id])
        task.result()

    def _drop_left_over(self, name: str) -> None:
        del self._left_over[name]
        self._attempts.store.remove(name)
