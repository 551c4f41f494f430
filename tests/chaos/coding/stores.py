"""What the balancers' stores of snapshots hold, read with SQLite and not through envfleet."""

import asyncio
import contextlib
import sqlite3

from chaos.leaks import settle


class Stores:
    """The databases under a run's ENVFLEET_HOME."""

    def __init__(self, folder):
        self._home = folder / "home"
        self.most_rows = 0

    def rows(self):
        return sum(_rows(file) for file in self._home.rglob("*.sqlite"))

    def size(self):
        """The bytes that they take on the disk, with their write-ahead logs."""
        return sum(file.stat().st_blocks * 512 for file in self._home.rglob("*.sqlite*"))

    async def after_episodes(self):
        """Call it with no rollout open."""
        await settle(lambda: not self.rows())
        return {"most_rows_in_stores": self.most_rows, "rows_left_in_stores": self.rows()}


@contextlib.asynccontextmanager
async def watching(folder):
    """Gives the `Stores`, and notes how full they get. That shows that the check looks in the right place."""
    stores = Stores(folder)

    async def watch():
        while True:
            stores.most_rows = max(stores.most_rows, await asyncio.to_thread(stores.rows))
            await asyncio.sleep(1)

    watcher = asyncio.create_task(watch())
    try:
        yield stores
    finally:
        watcher.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watcher


def _rows(file):
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=60)) as database:
        tables = database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        return sum(database.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for (name,) in tables)
