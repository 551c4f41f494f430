"""What the balancers' stores of snapshots take on the disk. A store that holds nothing has no file."""

import asyncio
import contextlib

from chaos.leaks import settle


class Stores:
    """The stores under a run's ENVFLEET_HOME."""

    def __init__(self, folder):
        self._home = folder / "home"
        self._largest = 0

    def size(self):
        """In bytes."""
        size = 0
        for file in self._home.rglob("snapshots.sqlite*"):
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size

    @contextlib.asynccontextmanager
    async def watching(self):
        """Note how large they get, which shows that the check looks in the right place."""

        async def watch():
            while True:
                self._largest = max(self._largest, self.size())
                await asyncio.sleep(1)

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watcher

    async def after_episodes(self):
        """Call it with no rollout open."""
        await settle(lambda: not self.size())
        return {"most_bytes_in_stores": self._largest, "bytes_left_in_stores": self.size()}
