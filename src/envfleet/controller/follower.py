"""Follows a fleet from another process, by its record."""

import asyncio
import logging
from collections.abc import Callable

from envfleet.controller.record import PENDING, FleetRecord, load
from envfleet.controller.startup import revive
from envfleet.errors import LaunchError
from envfleet.system.process import tail

# Hears a node's id and each stage that it reaches.
Report = Callable[[str, str], None]

MAX_REVIVALS = 3
_log = logging.getLogger("envfleet")


class Follower:
    """Reads a fleet's record as it changes, passes on the news, and restarts a controller that dies."""

    def __init__(self, record: FleetRecord, report: Report | None) -> None:
        self._record, self._report = record, report or (lambda node, stage: None)
        self._stages = {node.id: node.stage for node in record.nodes}
        self._warnings = set(record.warnings)
        self._revivals = 0

    async def until(self, reached: Callable[[FleetRecord], object], every: float = 0.05) -> FleetRecord:
        """The first record for which `reached` holds. Raises the fleet's cause for ending, if it ends first."""
        while True:
            record = load(self._record.name, ended=True)
            if record is None or record.created != self._record.created:
                raise self._record.cause()
            self._record = record
            self._pass_on_news(record)
            if not record.live:
                raise record.cause()
            if reached(record):
                return record
            if not record.controlled:
                self._revive(record)
            await asyncio.sleep(every)

    async def latest(self) -> FleetRecord:
        """The record as it is now."""
        return await self.until(lambda _: True)

    async def serving(self) -> FleetRecord:
        """The record, once the fleet takes rollouts."""
        return await self.until(lambda record: record.phase == "serving")

    async def settled(self) -> FleetRecord:
        """The record, once no node is on its way in or out. One that could not be removed has given a warning."""

        def is_settled(record: FleetRecord) -> bool:
            moving = record.within(*PENDING, "draining", "removing")
            return record.phase == "serving" and all(node.rental.removal_failed for node in moving)

        return await self.until(is_settled, every=0.1)

    def _pass_on_news(self, record: FleetRecord) -> None:
        stages = {node.id: node.stage for node in record.nodes}
        for node, stage in (dict.fromkeys(self._stages, "gone") | stages).items():
            if self._stages.get(node) != stage:
                self._report(node, stage)
        for warning in record.warnings:
            if warning not in self._warnings:
                _log.warning("%s", warning[1])
        self._stages, self._warnings = stages, set(record.warnings)

    def _revive(self, record: FleetRecord) -> None:
        if self._revivals > MAX_REVIVALS:
            raise LaunchError(f"The controller keeps stopping.\n{tail(record.folder / 'controller.log', 3000)}")
        if revive(record.name):
            self._revivals += 1
