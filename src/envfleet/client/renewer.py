"""Renews leases from a thread of its own, since a trainer may block its event loop for minutes."""

import asyncio
import contextlib
import threading
from collections.abc import Collection

from envfleet.client.connection import Session
from envfleet.errors import FleetError
from envfleet.wire.endpoint import Endpoint

_RENEWALS_PER_LEASE = 4


class Keeper:
    def __init__(self, endpoint: Endpoint, rollouts: Collection[str]) -> None:
        self._endpoint, self._rollouts = endpoint, rollouts
        self._lease = float("inf")
        self._stopped = False
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()

    def keep(self, lease: float) -> None:
        if lease < self._lease:
            self._lease = lease
            self._wake.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="envfleet-leases", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            renewed = True
            while not self._stopped:
                pause = self._lease / _RENEWALS_PER_LEASE
                if self._wake.wait(pause if renewed else min(pause, 1)):
                    self._wake.clear()
                elif rollouts := list(self._rollouts):
                    renewed = runner.run(self._renew(rollouts))

    async def _renew(self, rollouts: list[str]) -> bool:
        # A new connection each time: an old one may have died unseen, and there is no time to find out.
        endpoint = self._endpoint
        session = Session(endpoint.url, secret=endpoint.secret, token=endpoint.token, authority=endpoint.authority)
        try:
            with contextlib.suppress(FleetError, TimeoutError):
                async with asyncio.timeout(10):
                    await session.start()
                    await session.request("renew", body={"rollouts": rollouts})
                return True
            return False
        finally:
            await session.close()
