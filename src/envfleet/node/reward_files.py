"""Files that only a rollout's reward may see: where they wait, and the work that shows them while it runs."""

import asyncio
import posixpath
from collections.abc import Callable
from pathlib import Path

from envfleet.guest import contract
from envfleet.runtimes.server import OnOutcome, Outcome, Server, Work
from envfleet.runtimes.workspace import Workspace


class RewardFiles(Workspace):
    """A folder out of a box's reach, whose paths mean what they do in the box's own files, `shown_in`."""

    __slots__ = ("_shown_in",)

    def __init__(self, root: Path, shown_in: Workspace) -> None:
        super().__init__(str(root), shown_in.inside, shown_in.owner)
        self._shown_in = shown_in

    def check(self, path: str) -> list[str]:
        return super().check(posixpath.normpath("/" + "/".join(self._shown_in.check(path))).lstrip("/"))


class RewardWithFiles(Work):
    """A reward, between showing its files and hiding them again."""

    def __init__(self, server: Server, request: contract.Reward, files: RewardFiles, on_outcome: OnOutcome) -> None:
        self._reward: Work | None = None  # While the server has it.
        self._cancelled = False
        server.start_work(self._run(server, request, Path(files.root)), lambda ended: on_outcome(ended.result or ended))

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
        async with server.box.grading(files):
            if self._cancelled:
                raise asyncio.CancelledError
            self._reward = server.request(request, replied)
            try:
                return await reply
            finally:
                self._reward = None
