"""Files that only a rollout's reward may see: where they wait, and the work that shows them while it runs."""

import asyncio
import posixpath
from collections.abc import Callable
from pathlib import Path

from envfleet.guest import contract
from envfleet.runtimes.server import OnOutcome, Outcome, Server, Work
from envfleet.runtimes.workspace import Workspace

_POLL = 0.01


class RewardFiles(Workspace):
    """A folder out of a box's reach, whose paths mean what they do in the box's own files, `shown_in`.

    While it is `in_use` the rollout takes no transfer, since the model may hold a token for those.
    """

    __slots__ = ("_shown_in", "in_use")

    def __init__(self, root: Path, shown_in: Workspace) -> None:
        super().__init__(str(root), shown_in.inside, shown_in.owner)
        self._shown_in, self.in_use = shown_in, False

    def check(self, path: str) -> list[str]:
        return super().check(posixpath.normpath("/" + "/".join(self._shown_in.check(path))).lstrip("/"))


class RewardWithFiles(Work):
    """A reward, between showing its files and hiding them again. It first waits for the rollout's `transfers`."""

    def __init__(
        self,
        server: Server,
        request: contract.Reward,
        files: RewardFiles,
        transfers: Callable[[], int],
        on_outcome: OnOutcome,
    ) -> None:
        def ended(outcome: Outcome) -> None:
            files.in_use = False
            on_outcome(outcome.result or outcome)

        self._reward: Work | None = None  # While the server has it.
        self._cancelled, self._transfers = False, transfers
        files.in_use = True
        server.start_work(self._run(server, request, Path(files.root)), ended)

    def cancel(self) -> None:
        self._cancelled = True
        if self._reward is not None:
            self._reward.cancel()

    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        if self._reward is not None:
            self._reward.interrupt(since, done)
        else:
            asyncio.get_running_loop().call_soon(done)

    async def _run(self, server: Server, request: contract.Reward, files: Path) -> Outcome:
        def replied(outcome: Outcome) -> None:
            if not reply.done():
                reply.set_result(outcome)

        reply: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        while self._transfers():
            if self._cancelled:
                raise asyncio.CancelledError
            await asyncio.sleep(_POLL)
        async with server.box.grading(files):
            if self._cancelled:
                raise asyncio.CancelledError
            self._reward = server.request(request, replied)
            try:
                return await reply
            finally:
                self._reward = None
