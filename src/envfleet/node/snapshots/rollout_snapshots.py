"""One rollout's snapshots on its node: all that goes into one, and the steps by which it goes on from one."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from envfleet import faults
from envfleet.errors import FleetError, RolloutLost, Unsaveable
from envfleet.guest import contract
from envfleet.node.pool import Pool, PooledServer
from envfleet.node.snapshots.folders import top_of
from envfleet.node.snapshots.restorer import Restorer
from envfleet.node.snapshots.saver import Saver
from envfleet.node.snapshots.scanner import Content, Scanner, Stamp
from envfleet.runtimes.box import SavedFolder
from envfleet.runtimes.image.boxes import ImageBoxes
from envfleet.runtimes.image.server import ImageServer, start_restored_box
from envfleet.runtimes.server import GuestServer
from envfleet.system.threads import outlast
from envfleet.wire import messages
from envfleet.wire.protocol import pack, unpack

SNAPSHOT_TIMEOUT = 900.0  # For one step of saving or restoring.
_REWARD_FILES = b"reward_files"
_OWN_PART = "rollout"
_T = TypeVar("_T")


class RolloutPart(msgspec.Struct):
    """What the agent itself knows of a rollout. `code` and `image` say what the rest of its snapshot relies on."""

    is_set_up: bool
    episode_over: bool
    logs: list[str]
    code: str = ""
    image: str = ""


class RolloutSnapshots:
    """Saves a rollout for the one `balancer` that keeps its snapshots. Its coroutines must run one at a time."""

    def __init__(self, balancer: str, pool: Pool, pooled: PooledServer, restoring: bool) -> None:
        self.balancer, self.owner_is_gone = balancer, False
        self.is_unsaved = False  # Whether its last save failed, so that it cannot be restored.
        self.reward_folder: Path | None = None
        self._pool, self._server = pool, pooled.server
        self._restorer = Restorer() if restoring else None
        # With no sandbox, each box has its own path, which the next box cannot take over.
        forked = pooled.server.box.saved_folders.get("workspace") if not pool.runtime.sandbox.namespaces else None
        self._unmovable = os.fsencode(os.path.dirname(forked.path)) if forked else b""
        self._has_shown_path = self._is_closed = False
        self._pooled = pooled
        self._saver: Saver | None = None
        self._thread: asyncio.Future[Any] | None = None
        pooled.server.box.had_transfer = True

    @property
    def waits_for_snapshot(self) -> bool:
        """Whether it was opened to be restored, and has not gone on from a snapshot yet."""
        return self._restorer is not None

    def goes_on_elsewhere(self, fault: FleetError | None) -> bool:
        """Whether a rollout that ends in this way is one that its balancer restores, or was never more than a slot."""
        if self.waits_for_snapshot:
            return True
        return fault is not None and faults.of(fault).recoverable and not self.owner_is_gone

    def facts(self) -> messages.SnapshotFacts:
        """What its balancer must know."""
        concurrent = [tool for tool, order in self._pool.orders.items() if order == "concurrent"]
        box = self._server.box
        return messages.SnapshotFacts(concurrent, box.in_use.plan.image.key if isinstance(box, ImageBoxes) else "")

    def note_files(self, files: dict[Stamp, Content]) -> None:
        """These have just been put in its workspace."""
        self._own_saver().scanner.known_files.update(files)

    def note_reply(self, packed: bytes) -> None:
        """The model is about to see this."""
        self._has_shown_path |= bool(self._unmovable) and self._unmovable in packed

    async def save(self, base: int, rollout: str, own: RolloutPart) -> messages.Saved:
        """What has changed since version `base`, or why the rollout cannot be saved. `rollout` is its server's id."""
        own.code, own.image = self._code(), self._image()
        try:
            if self._has_shown_path:
                raise Unsaveable("a result has shown the workspace's path, which only a sandbox keeps the same")
            # The processes come first: one that ended after the files were read could have left more.
            parts = await self._server.save(rollout, self._pool.spec.snapshot) if own.is_set_up else {}
            parts[_OWN_PART] = pack(own)
            mapped = self._server.mapped_files
            saved = await self._in_thread(lambda: self._own_saver().save(base, self._tops(), parts, mapped))
        except Unsaveable as error:
            saved = messages.Saved(why_not=str(error))
        self.is_unsaved = bool(saved.why_not)
        return saved

    async def read(self, request: messages.ReadChunks) -> messages.Chunks:
        """Chunks of what was last saved."""
        try:
            return messages.Chunks(await self._in_thread(lambda: self._own_saver().read(request.places)))
        except Unsaveable as error:
            return messages.Chunks(why_not=str(error))

    async def put(self, request: messages.PutFiles) -> messages.Done:
        """Write the next of a snapshot's files."""
        restorer = self._own_restorer()

        def write() -> None:
            if self.reward_folder is None and any(top_of(entry.path) == _REWARD_FILES for entry in request.entries):
                self.reward_folder = self._server.box.private_folder()
            restorer.add(self._tops(), request.entries, request.chunks)

        await self._restore(write)
        return messages.Done()

    async def resume(self, setup: contract.Setup) -> RolloutPart:
        """Start the server on the files that have been written, and give it the rest of its state."""
        restorer, server = self._own_restorer(), self._server
        await self._restore(restorer.finish)
        own = unpack(restorer.parts.pop(_OWN_PART), RolloutPart)
        if own.is_set_up and own.code != self._code():
            raise _unusable("the environment has been updated since, and its new code may not fit the saved state")
        if own.image != self._image():
            raise _unusable("its image is not the same on this node, and its files are changes to that image")
        scanner = self._own_saver().scanner
        scanner.known_files = restorer.files

        def check_files() -> None:
            scanner.scan(self._tops())
            restorer.check_kept(scanner.entries)

        await self._pool.start_restored(self._pooled)
        if isinstance(server, GuestServer):
            await self._restore(check_files)
        if own.image:
            await start_restored_box(server)
        if own.is_set_up:
            await server.resume(setup, restorer.parts, self._pool.spec.snapshot)
        elif isinstance(server.box, ImageBoxes):
            await server.box.in_use.start_entrypoint()
        self._restorer = None
        return own

    def close(self) -> None:
        """The rollout has ended. Its watches go first, or each would tell of its file's removal."""
        self._is_closed = True
        if self._thread is not None:
            loop, scanner = asyncio.get_running_loop(), self._own_saver().scanner
            self._thread.add_done_callback(lambda _: loop.run_in_executor(None, scanner.close))

    def _own_saver(self) -> Saver:
        """It is made late, since a rollout's limits are known only once its box has been prepared."""
        self._saver = self._saver or Saver(Scanner(self._pooled.limits.workspace, self._unmovable))
        return self._saver

    def _own_restorer(self) -> Restorer:
        if self._restorer is None:
            raise _unusable("this rollout was not opened to be restored")
        return self._restorer

    def _tops(self) -> dict[bytes, SavedFolder]:
        box = self._server.box
        tops = {name.encode(): folder for name, folder in box.saved_folders.items()}
        if self.reward_folder is not None:
            owner = box.in_use.owner if isinstance(box, ImageBoxes) else self._pool.owner
            tops[_REWARD_FILES] = SavedFolder(str(self.reward_folder), owner)
        return tops

    def _code(self) -> str:
        """An episode that the agent plays runs none of the environment's code, and so outlives an update."""
        return "" if isinstance(self._server, ImageServer) else self._pool.runtime.fingerprint

    def _image(self) -> str:
        box = self._server.box
        return box.in_use.base if isinstance(box, ImageBoxes) else ""

    async def _restore(self, write: Callable[[], None]) -> None:
        try:
            await self._in_thread(write)
        except Unsaveable as error:
            raise _unusable(str(error)) from None
        except OSError as error:
            raise RolloutLost(f"The node could not write the snapshot: {error}.", reason="no_workspace") from None

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        """A caller that is cancelled stops a scan, and waits for the thread, which is using the box's folders."""
        if self._is_closed:
            raise asyncio.CancelledError
        scanner = self._own_saver().scanner
        scanner.must_stop = False
        running = asyncio.get_running_loop().run_in_executor(None, work)
        self._thread = running
        try:
            return await asyncio.shield(running)
        finally:
            scanner.must_stop = not running.done()
            await outlast(running)


def _unusable(why: str) -> RolloutLost:
    return RolloutLost(f"Its snapshot cannot be used: {why}.", reason="unsaved")
