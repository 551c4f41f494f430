"""The fleet's balancer, as the controller keeps it: one address for as long as the fleet lasts."""

import asyncio
import logging
import signal
import socket
import time
from typing import Any
from urllib.parse import urlsplit

from envfleet.auth import SECRET_VARIABLE
from envfleet.client.connection import Session
from envfleet.controller.record import FleetRecord
from envfleet.errors import FleetError, LaunchError
from envfleet.spec import host_and_port, url_of
from envfleet.system.process import read_port, spawn, tail

HUNG_AFTER = 6  # Unanswered requests in a row.
_ANSWER_WITHIN = 10.0
log = logging.getLogger(__name__)


class Front:
    def __init__(self, record: FleetRecord, secret: str) -> None:
        self._record, self._secret = record, secret
        self._session: Session | None = None
        self._told: dict[str, Any] | None = None
        self._unanswered = 0

    async def exchange(self, wanted: dict[str, Any]) -> dict[str, Any] | None:
        """Tell the balancer the wanted state and return its status, or None if it is silent. Starts it if need be."""
        balancer = self._record.balancer
        if balancer and self._unanswered >= HUNG_AFTER:
            await balancer.stop(signal.SIGKILL)
        if not (balancer and balancer.alive() and self._record.url):
            await self._start()
        try:
            async with asyncio.timeout(_ANSWER_WITHIN):
                if self._session is None:
                    self._session = Session(self._record.url, secret=self._secret)
                    await self._session.start()
                if wanted != self._told:
                    await self._session.request("configure", body=wanted)
                    self._told = wanted
                status = await self._session.request("status")
        except (TimeoutError, FleetError) as error:
            log.warning("The balancer did not answer: %r", error)
            self._unanswered += 1
            await self.close()
            return None
        self._unanswered = 0
        return status

    async def tell(self, node: str, op: str, body: dict[str, Any], timeout: float = 30) -> dict[str, Any]:
        """On a connection of its own, which an exchange gone wrong cannot close under a long reload."""
        session = Session(self._record.url, secret=self._secret)
        try:
            async with asyncio.timeout(timeout):
                await session.start()
                return await session.request("node", body={"id": node, "op": op, "body": body})
        except TimeoutError:
            raise LaunchError(f"Node {node} did not answer `{op}` within {timeout:g}s.") from None
        finally:
            await session.close()

    async def close(self) -> None:
        session, self._session, self._told = self._session, None, None
        if session:
            await session.close()

    async def _start(self) -> None:
        await self.close()
        record = self._record
        if record.balancer:
            await record.balancer.stop(signal.SIGKILL)
            log.warning("The balancer %s. Starting another.", record.balancer.ending())
        host, port = host_and_port(record.spec.listen)
        public = socket.gethostname() if host in ("0.0.0.0", "::") else host
        port_file, log_file = record.folder / "balancer.port", record.folder / "balancer.log"
        port_file.unlink(missing_ok=True)
        arguments: list[object] = ["balancer", "--name", record.name, "--host", host, "--public-host", public]
        arguments += ["--port", urlsplit(record.url).port or port, "--port-file", port_file]
        arguments += ["--owner", record.owner.pid] if record.owner else []
        began = time.monotonic()
        record.balancer, self._unanswered = (
            spawn("envfleet", arguments, log_file, {SECRET_VARIABLE: self._secret}, record=id),
            0,
        )
        record.save()
        bound = await read_port(record.balancer, port_file, 120)
        if bound is None:
            raise LaunchError(
                f"The balancer did not listen on {record.spec.listen} after {time.monotonic() - began:.0f}s.\n"
                + tail(log_file, 2000).rstrip(),
                hint="`listen` should be an address of this machine, with a free port.",
            )
        record.url = record.url or url_of(public, bound)
