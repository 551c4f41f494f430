"""Machines on which someone else runs `envfleet node`. They are used, never started or stopped."""

import asyncio
from collections.abc import Callable

import aiohttp

from envfleet.controller.providers.base import Machine, Offer, Provider
from envfleet.errors import LaunchError
from envfleet.wire.endpoint import Endpoint, http_client
from envfleet.wire.protocol import SUBPROTOCOL


class AttachProvider(Provider):
    """Uses the nodes at the spec's `addresses`."""

    grows = False
    parallel = 32
    boot = 2.0
    shutdown = 0.0
    patience = 30.0

    async def offers(self) -> list[Offer]:
        """An offer for each address, as an entry of its own, so that spreading nodes over entries takes each once."""
        return [Offer(None, entry=entry) for entry in range(len(self.spec.addresses))]

    async def launch(self, machine: Machine, deadline: float | None, report: Callable[[str], None]) -> None:
        """Check that a node at the address accepts our secret."""
        machine.url = self.spec.addresses[machine.offer.entry]
        report("connecting")
        # The balancer would keep dialling. Trying once here tells a wrong address or secret at once.
        endpoint = Endpoint(machine.url, secret=self.secret)
        try:
            async with asyncio.timeout(self.patience), http_client() as http:
                await (
                    await http.ws_connect(f"{endpoint.url}/node/link", protocols=[SUBPROTOCOL], **endpoint.options())
                ).close()
        except (aiohttp.ClientError, OSError) as error:
            said = getattr(error, "status", None) or getattr(error, "strerror", None) or type(error).__name__
            raise LaunchError(
                f"No node at {machine.url} let us in ({said}).",
                hint="Check that `envfleet node` runs there with the same ENVFLEET_SECRET, and that the port is open.",
            ) from None

    async def failure(self, machine: Machine) -> str | None:
        """Always None: there is nobody to ask, and the machine's owner may start its agent again at any time."""
        return None

    async def remove(self, machine: Machine) -> None:
        """Nothing was made, so there is nothing to remove."""

    async def update(self, machine: Machine) -> None:
        """The node reloads whatever its owner has put in its folder."""

    async def logs(self, machine: Machine) -> str:
        """Where to find the log, which cannot be read from here."""
        return f"{machine.url} does not answer. Its log is on that machine."
