"""Sends the folders of images that a fleet has said it lacks."""

import asyncio
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import aiohttp
from yarl import URL

from envfleet import faults, image_keys
from envfleet.client.connection import Connection
from envfleet.client.sources import local_errors
from envfleet.errors import FleetError, RolloutLost, copy_of
from envfleet.system.tasks import background
from envfleet.system.threads import finish_in_thread
from envfleet.wire import messages
from envfleet.wire.endpoint import error_in

ATTEMPTS = 4
SEND_TIMEOUT = 3600.0


class BuildFolders:
    """A connection's uploads of build folders. Rollouts that ask for the same one at once share an upload."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending: dict[str, asyncio.Task[FleetError | None]] = {}
        self._arrived_at: dict[str, float] = {}

    async def send(self, key: str, folder: Path, asked_at: float) -> None:
        """Send a folder, unless it has arrived since `asked_at`, when the request that found it lacking was made."""
        if self._arrived_at.get(key, asked_at) > asked_at:
            return
        if key not in self._sending:
            self._sending[key] = background(self._send(key, folder))
        if (error := await asyncio.shield(self._sending[key])) is not None:
            raise copy_of(error)

    async def _send(self, key: str, folder: Path) -> FleetError | None:
        """Gives its fault, and does not raise it, since all who waited may have left."""
        try:
            with local_errors(folder), tempfile.NamedTemporaryFile(prefix="envfleet-build-") as tar:
                await finish_in_thread(image_keys.pack_folder, folder, tar.file)
                tar.flush()
                await self._put_until_done(key, folder, tar.name)
            self._arrived_at[key] = time.monotonic()
        except FleetError as error:
            return error
        finally:
            del self._sending[key]
        return None

    async def _put_until_done(self, key: str, folder: Path, tar: str) -> None:
        for count in range(ATTEMPTS):
            try:
                return await self._put(key, tar)
            except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
                trouble = str(error) or f"it took over {SEND_TIMEOUT:g}s"
            except FleetError as error:
                if not (faults.of(error).transient or faults.of(error).recoverable):
                    raise
                trouble = error.message
            await self._connection.request(messages.Ping())  # This waits for a balancer to return.
            await asyncio.sleep(0.1 * 2**count)
        raise RolloutLost(f"Sending the build folder {folder} failed {ATTEMPTS} times: {trouble}", reason="image")

    async def _put(self, key: str, tar: str) -> None:
        endpoint, http = self._connection.endpoint, self._connection.http
        url = URL(f"{endpoint.url}/v1/images/{quote(key, safe='')}", encoded=True)
        with open(tar, "rb") as body:
            async with asyncio.timeout(SEND_TIMEOUT), http.put(url, data=body, **endpoint.options()) as response:
                if not response.ok:
                    raise await error_in(response)
