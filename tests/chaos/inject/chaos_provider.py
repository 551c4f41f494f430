"""The controller's side of `chaos.cloud`."""

import asyncio
import os

import aiohttp

from envfleet.controller.providers.base import Provider


class ChaosProvider(Provider):
    """A provider whose machines are the chaos run's hosts. It keeps no state, and asks the run's cloud over HTTP."""

    boot = 2.0
    shutdown = 0.0

    async def launch(self, machine, deadline, report):
        # A node that drains keeps its host until it has ended, so its replacement may have to wait.
        while not (url := await _ask("launch", machine, secret=self.secret)):
            await asyncio.sleep(0.2)
        machine.url = url

    async def failure(self, machine):
        return await _ask("failure", machine)

    async def remove(self, machine):
        await _ask("remove", machine)

    async def update(self, machine):
        """The run never changes its spec or its environment."""

    async def logs(self, machine):
        return "The nodes' logs are in the folder given to --logs."


async def _ask(action, machine, **body):
    url = f"{os.environ['CHAOS_CLOUD']}/{action}/{machine.id}"
    async with aiohttp.request("POST", url, json=body, raise_for_status=True) as response:
        return await response.json()
