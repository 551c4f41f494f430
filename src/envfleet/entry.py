"""`envfleet.launch` and `envfleet.connect`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from envfleet.auth import SECRET_VARIABLE
from envfleet.client import Fleet
from envfleet.client.connection import Session
from envfleet.controller import control, store
from envfleet.controller.record import FleetRecord, require
from envfleet.errors import FleetError, LaunchError, SpecError, Unauthorized
from envfleet.specfile import load_spec

if TYPE_CHECKING:
    from envfleet.spec import Spec

TOKEN_VARIABLE = "ENVFLEET_TOKEN"
log = logging.getLogger("envfleet")


@contextlib.asynccontextmanager
async def launch(file: str | Path) -> AsyncIterator[Fleet]:
    """Start the fleet that this spec describes. It is removed when the block ends, or this process does."""
    async with launching(load_spec(file, check_folder=True)) as fleet:
        yield fleet


@contextlib.asynccontextmanager
async def launching(
    spec: "Spec", *, confirm: control.Confirm | None = None, report: control.Report | None = None
) -> AsyncIterator[Fleet]:
    """`confirm` is given an offer for each node before any is rented. `report` hears each node's id and stage."""
    record = await control.start(spec, owned=True, confirm=confirm)
    try:
        follower = control.Follower(record, report)
        await follower.serving()
        async with connect(spec.name) as fleet:
            following = asyncio.create_task(_follow(follower))
            try:
                yield fleet
            finally:
                following.cancel()
    finally:
        await control.down(spec.name, created=record.created)


@contextlib.asynccontextmanager
async def connect(name_or_url: str, token: str | None = None, secret: str | None = None) -> AsyncIterator[Fleet]:
    """Use a running fleet, and leave it running.

    An address needs a token or the secret, which default to $ENVFLEET_TOKEN and $ENVFLEET_SECRET.
    """
    target = str(name_or_url).strip()
    token, secret = token and token.strip(), secret and secret.strip()
    if "://" in target:
        if not token and not secret:
            token, secret = (os.environ.get(name, "").strip() for name in (TOKEN_VARIABLE, SECRET_VARIABLE))
        if not token and not secret:
            raise Unauthorized(
                f"{target} needs a token.", hint=f"Pass one, or set {TOKEN_VARIABLE}; see `envfleet token`."
            )
    else:
        record = await _reachable(target)
        target, secret = record.url, secret or store.secret(record.name)
    session = Session(target, token=token) if token else Session(target, secret=secret or "")
    await session.start()
    fleet = Fleet(session)
    try:
        yield fleet
    finally:
        await fleet.close()


async def _reachable(name: str) -> FleetRecord:
    if ":" in name:
        raise SpecError(f"{name!r} is neither a fleet's name nor an address.", hint=f"Did you mean https://{name}?")
    record = require(name)
    if not record.url:
        return await control.Follower(record, None).until(lambda record: record.url)
    if not record.controlled and not (record.balancer and record.balancer.alive()):
        raise LaunchError(
            f"Fleet {name!r} has lost its controller and its balancer.",
            hint=f"`envfleet up` on its spec adopts the nodes; `envfleet down {name}` removes them.",
        )
    return record


async def _follow(follower: control.Follower) -> None:
    try:
        await follower.until(lambda record: False, every=1)
    except FleetError as error:
        log.warning("%s", error.message)
