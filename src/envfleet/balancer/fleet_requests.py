"""The requests that a balancer answers by asking its nodes."""

import asyncio
import contextlib
from collections.abc import Callable

from envfleet.balancer.nodes import NodeLinks
from envfleet.defaults import SLOT_WAIT
from envfleet.errors import FleetBusy, FleetError
from envfleet.wire import messages
from envfleet.wire.status import RolloutRecord

_POLL = 0.05


async def describe(
    nodes: NodeLinks, refusal: Callable[[], FleetError | None], summary: Callable[[], str]
) -> messages.Description:
    """The environment, from a node that serves it. This waits for one as long as a rollout would wait for a slot."""
    for _ in range(int(SLOT_WAIT / _POLL)):
        ready = [node for node in nodes.all if node.health.state == "ready"]
        serving = ready or [node for node in nodes.all if node.health.state == "draining"]
        if serving:
            with contextlib.suppress(FleetError):
                return await serving[0].ask(messages.Describe())
        elif (error := refusal()) is not None:
            raise error
        await asyncio.sleep(_POLL)
    raise FleetBusy(f"No node was ready in {SLOT_WAIT:g}s: {summary()}.", hint="See `envfleet logs`.")


async def find_record(nodes: NodeLinks, rollout: str) -> RolloutRecord:
    """The record of a rollout's latest attempt. Every node is asked, since a replay may have gone to any."""
    rollout = nodes.directory.id_of(rollout)
    records = list((await nodes.ask_all(messages.FindRecord(rollout))).values())
    records = records or [record for record in nodes.losses if record.id == rollout]
    if not records:
        raise FleetError(
            f"No node has a record of rollout {rollout[:100]!r}.", hint="Nodes keep only recent ones.", reason="unknown"
        )
    return max(records, key=lambda record: record.started)


async def recent_records(nodes: NodeLinks, limit: int) -> list[RolloutRecord]:
    """The fleet's failures, and then its other rollouts, each with the newest first."""
    replies = await nodes.ask_all(messages.ListRecords(limit))
    records = nodes.with_losses([record for reply in replies.values() for record in reply])
    records.sort(key=lambda record: (record.outcome in ("open", "ok"), -record.started))
    return records[:limit]
