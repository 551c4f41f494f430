"""What other processes do to a fleet: start it, follow it, change it and remove it."""

import asyncio
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from envfleet import auth, folder
from envfleet.controller import offer_choice, store, teardown
from envfleet.controller.providers import provider_for
from envfleet.controller.providers.base import Offer
from envfleet.controller.record import PENDING, FleetRecord, load, require
from envfleet.errors import LaunchError, SpecError
from envfleet.spec import Spec
from envfleet.system.home import home
from envfleet.system.process import ProcessId, spawn, tail

Confirm = Callable[[list[Offer]], bool]
Report = Callable[[str, str], None]

MAX_REVIVALS = 3
_DEAF_AFTER = 30.0
_STUCK_AFTER = 2400.0
# A running node or balancer cannot change these.
_FIXED = (
    *("provider", "resources", "addresses", "listen", "servers_per_node", "rollouts_per_server"),
    *("idle_timeout", "max_lifetime", "secrets"),
)
log = logging.getLogger("envfleet")


async def start(spec: Spec, *, owned: bool, confirm: Confirm | None = None) -> FleetRecord:
    """Record the fleet and start its controller. An owned fleet ends when this process does."""
    _check_secrets(spec)
    if (old := load(spec.name)) and (old.orphaned or not old.live):
        await down(spec.name, created=old.created)
    lock = store.lock(spec.name)
    if lock is None or store.exists(spec.name):
        if lock:
            lock.close()
        raise LaunchError(
            f"A fleet named {spec.name!r} is already running.",
            hint=f"Use it by its name, change `name` in the spec, or remove it with `envfleet down {spec.name}`.",
        )
    with lock:
        try:
            record = await _prepare(spec, confirm)
            record.owner = ProcessId.of(os.getpid()) if owned else None
            _hand_over(record, lock)
        except BaseException:
            store.discard(spec.name)
            raise
    return record


def revive(name: str) -> bool:
    """Start a controller if the fleet has none, and say whether it did. The new one adopts the nodes."""
    if lock := store.lock(name):
        with lock:
            record = require(name)
            _check_secrets(record.spec)
            _hand_over(record, lock)
        return True
    return False


def wish(name: str, *, size: int | None = None, spec: Spec | None = None) -> int:
    """Ask the controller for a size, or for a spec's own, and return the serial under which it will answer."""
    record = require(name)
    if not record.live:
        raise record.cause()
    serial = max(time.time_ns() // 1000, record.wish + 1)
    keys = _snapshot(spec, record.folder / "revisions" / str(serial)) if spec and _differs(record.spec, spec) else None
    revive(name)
    store.write(record.folder / "wish.json", {"serial": serial, "size": size, "keys": keys})
    return serial


def check_update(record: FleetRecord, spec: Spec) -> None:
    old = record.spec
    changed = [f"`{key}`" for key in _FIXED if getattr(old, key) != getattr(spec, key)]
    before, after = old.budget.total, spec.budget.total
    if before != after and (before is None or after is None or after < before):
        changed.append("`budget.total`, other than to raise it")  # Nodes already hold deadlines paid from it.
    if changed:
        raise SpecError(
            f"Fleet {spec.name!r} is running, and cannot change {', '.join(changed)}.",
            hint=f"Run `envfleet down {spec.name}` first, or give the new fleet another `name`.",
        )
    offer_choice.usable(record.offers, spec.budget)


class Follower:
    """Reads a fleet's record as it changes, passes on the news, and restarts a controller that dies."""

    def __init__(self, record: FleetRecord, report: Report | None) -> None:
        self.record, self._report = record, report or (lambda node, stage: None)
        self._stages = {node.id: node.stage for node in record.nodes}
        self._warnings = set(record.warnings)
        self._revivals = 0

    async def until(self, reached: Callable[[FleetRecord], object], every: float = 0.05) -> FleetRecord:
        """Raises the fleet's reason for ending, if it ends first."""
        while True:
            record = load(self.record.name, ended=True)
            if record is None or record.created != self.record.created:
                raise self.record.cause()
            self.record = record
            self._tell(record)
            if not record.live:
                raise record.cause()
            if reached(record):
                return record
            if not record.controlled:
                self._revive(record)
            await asyncio.sleep(every)

    async def serving(self) -> FleetRecord:
        return await self.until(lambda record: record.phase == "serving")

    async def settled(self, serial: int = 0) -> FleetRecord:
        """The wish has been taken up, and no node is on its way in, on its way out or waiting for an update."""
        return await self.until(
            lambda record: (
                record.phase == "serving"
                and record.wish >= serial
                and not record.within(*PENDING, "draining", "removing")
                and all(node.revision == record.revision for node in record.nodes)
            ),
            every=0.1,
        )

    def _tell(self, record: FleetRecord) -> None:
        stages = {node.id: node.stage for node in record.nodes}
        for node, stage in (dict.fromkeys(self._stages, "gone") | stages).items():
            if self._stages.get(node) != stage:
                self._report(node, stage)
        for warning in record.warnings:
            if warning not in self._warnings:
                log.warning("%s", warning[1])
        self._stages, self._warnings = stages, set(record.warnings)

    def _revive(self, record: FleetRecord) -> None:
        if self._revivals > MAX_REVIVALS:
            raise LaunchError(f"The controller keeps stopping.\n{tail(record.folder / 'controller.log', 3000)}")
        self._revivals += revive(record.name)


async def down(name: str, *, created: float | None = None, forget: bool = False) -> bool:
    """Returns once every machine is seen to be gone, with whether there was a fleet. `created` picks out one launch."""
    asked: tuple[ProcessId | None, float] = (None, 0.0)
    found = False
    while (record := load(name)) and created in (None, record.created):
        found, created = True, record.created
        if lock := store.lock(name):
            with lock:
                if (record := load(name)) and record.created == created:
                    await _remove(record, forget)
            break
        if record.controller and record.controller != asked[0]:
            asked = (record.controller, time.monotonic())
            record.controller.signal(signal.SIGTERM)
            record.controller.signal(signal.SIGCONT)
        elif record.controller and time.monotonic() - asked[1] > (_DEAF_AFTER if record.live else _STUCK_AFTER):
            record.controller.signal(signal.SIGKILL)
        await asyncio.sleep(0.03)
    if asked[0]:
        await asked[0].stop(0)  # It has removed the record, and is about to exit.
    return found


async def _remove(record: FleetRecord, forget: bool) -> None:
    provider = record.provider()
    try:
        await teardown.remove_all(record, provider)
    except LaunchError as survivors:
        if not forget:
            raise
        log.warning("%s\nTheir record is dropped, as asked.", survivors.message)
        for node in list(record.nodes):
            record.retire(node, time.time())
    finally:
        await provider.close()
    await teardown.finish(record)


async def _prepare(spec: Spec, confirm: Confirm | None) -> FleetRecord:
    secret = auth.new_secret()
    if spec.provider == "attach":
        secret = os.environ.get(auth.SECRET_VARIABLE, "").strip()
        if len(secret) < auth.MIN_SECRET:
            raise SpecError(f"`provider: attach` needs {auth.SECRET_VARIABLE} to hold the secret that the nodes have.")
    place = store.create(spec.name, secret)
    keys = _snapshot(spec, place / "revisions" / "0")
    provider = provider_for(spec, secret, place)
    try:
        offers = await provider.offers()
    finally:
        await provider.close()
    usable = offer_choice.usable(offers, spec.budget)
    chosen = offer_choice.choose(usable, [], max(1, spec.nodes.min), spec.budget.hourly or math.inf)
    if provider.rents and confirm and not confirm(chosen):
        raise LaunchError("Nothing was launched.", reason="declined")
    return FleetRecord(spec.name, keys, time.time(), usable, provider.shutdown, rents=provider.rents)


def _hand_over(record: FleetRecord, lock: IO[bytes]) -> None:
    """The controller inherits the lock, so there is no moment at which the fleet is nobody's."""
    # From then on only the controller writes the record, its own pid included.
    record.controller = None
    record.save()
    record.controller = spawn(
        "envfleet.controller",
        [record.name, lock.fileno()],
        record.folder / "controller.log",
        {"ENVFLEET_HOME": str(home())},
        record=lambda _: None,
        keep=[lock.fileno()],
    )


def _snapshot(spec: Spec, place: Path) -> dict[str, Any]:
    """A node launched hours from now must get the same files as the first, however the folder is edited meanwhile."""
    if spec.provider != "attach":
        copy = place / (spec.env.name or "env")
        folder.copy_shipped(spec.env, copy)
        spec = spec.model_copy(update={"env": copy})
    return spec.model_dump(mode="json")


def _differs(old: Spec, new: Spec) -> bool:
    if new.provider == "attach":
        return True  # Its nodes' folders cannot be seen from here.
    same_keys = old.model_copy(update={"env": new.env}) == new
    return not same_keys or folder.fingerprint(old.env) != folder.fingerprint(new.env)


def _check_secrets(spec: Spec) -> None:
    missing = [name for name in spec.secrets if name not in os.environ]
    if missing and spec.provider != "attach":
        raise SpecError(
            f"The spec's `secrets` name {', '.join(missing)}, which is not set here.", hint="Export it first."
        )
