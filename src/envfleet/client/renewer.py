"""Renews leases from a thread of its own, since a trainer may block its event loop for minutes."""

import asyncio
import threading
from collections.abc import Collection

from envfleet.client.connection import Connection
from envfleet.errors import FleetError
from envfleet.wire.endpoint import Endpoint
from envfleet.wire.messages import Renew
from envfleet.wire.protocol import RENEWALS_PER_LEASE

_RENEWAL_TIMEOUT = 10


class LeaseRenewer:
    """Renews the lease of each id in `rollouts`, a collection that its owner keeps up to date."""

    def __init__(self, endpoint: Endpoint, rollouts: Collection[str]) -> None:
        self._endpoint, self._rollouts = endpoint, rollouts
        self._lease = float("inf")
        self._stopped = False
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()

    def keep(self, lease: float) -> None:
        """Renew from now on, often enough for a lease of this many seconds."""
        if lease < self._lease:
            self._lease = lease
            self._wake.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="envfleet-leases", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Renew no more."""
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            renewed = True
            while not self._stopped:
                pause = self._lease / RENEWALS_PER_LEASE
                if self._wake.wait(pause if renewed else min(pause, 1)):
                    self._wake.clear()
                elif rollouts := list(self._rollouts):
                    renewed = runner.run(self._renew(rollouts))

    async def _renew(self, rollouts: list[str]) -> bool:
        # A new connection each time: an old one may have died unseen, and there is no time to find out.
        try:
            async with asyncio.timeout(_RENEWAL_TIMEOUT):
                connection = await Connection.to(self._endpoint)
                try:
                    await connection.request(Renew(rollouts))
                finally:
                    await connection.close()
        except (FleetError, TimeoutError):
            return False
        return True
