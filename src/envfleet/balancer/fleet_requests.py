"""Requests about the whole fleet."""

import asyncio
import os
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from envfleet.auth import Grant
from envfleet.balancer.node_link import Member
from envfleet.errors import FleetBusy, FleetError, SpecError, from_wire
from envfleet.wire.protocol import Body, field, ignore, pack

if TYPE_CHECKING:
    from envfleet.balancer.router import Hub

DESCRIBE_WAIT = 600
_NODE_OPS = frozenset(["drain", "stop", "extend", "logs", "reload", "stats", "records"])


async def handle(hub: "Hub", grant: Grant, op: str, body: Body) -> Body:
    match op:
        case "describe":
            return await _describe(hub)
        case "status":
            grant.require("viewer")
            stats = await hub.ask_all("stats") if body.get("stats") else {}
            report = status(hub)
            for node in report["nodes"]:
                if node["id"] in stats:
                    node["stats"] = stats[node["id"]]
            return report
        case "record":
            grant.require("viewer")
            return await _record(hub, field(body, "rollout", str))
        case "renew":
            grant.require("trainer")
            _renew(hub, [str(rollout) for rollout in field(body, "rollouts", list)])
            return {}
        case "configure":
            grant.require("admin")
            nodes = [(field(node, "id", str), field(node, "url", str)) for node in field(body, "nodes", list)]
            hub.notes = field(body, "notes", dict, {})
            hub.configure(nodes, from_wire(body["closed"]) if body.get("closed") else None)
            return {}
        case "node" if body.get("op") in _NODE_OPS:
            grant.require("admin")
            member = next((member for member in hub.members.values() if member.id == body.get("id")), None)
            if member is None:
                raise FleetError(f"The fleet has no node {body.get('id')!r}.", reason="unknown")
            return await member.ask(body["op"], field(body, "body", dict, {}))
    raise SpecError(f"There is no request {op[:64]!r}.", hint="The client may be newer than the fleet.")


def status(hub: "Hub") -> Body:
    nodes = [member.status() for member in hub.members.values()]
    return {
        "name": hub.name or next((m.facts["name"] for m in hub.members.values() if m.facts), ""),
        "url": hub.url,
        "slots": sum(node["slots"] for node in nodes),
        "busy": sum(node["busy"] for node in nodes),
        "waiting": hub.admission.placement.waiting,
        "balancer": {"pid": os.getpid()},
        "nodes": nodes,
    } | hub.notes


def summary(hub: "Hub") -> str:
    report = status(hub)
    states = ", ".join(f"{count} {state}" for state, count in Counter(n["state"] for n in report["nodes"]).items())
    trouble = next((f"; {node['id']}: {node['error'].rstrip('.')}" for node in report["nodes"] if node["error"]), "")
    counts = f"{report['busy']} of {report['slots']} slots busy, {report['waiting']} waiting"
    return f"{counts}, nodes: {states or 'none'}{trouble}"


async def _describe(hub: "Hub") -> Body:
    for _ in range(DESCRIBE_WAIT * 20):
        serving = [member for member in hub.members.values() if member.state in ("ready", "draining")]
        for member in sorted(serving, key=lambda member: member.state != "ready")[:1]:
            try:
                return await member.ask("describe", {})
            except FleetError:
                break
        if not serving and (refusal := hub.refusal()) is not None:
            raise refusal
        await asyncio.sleep(0.05)
    raise FleetBusy(f"No node was ready in {DESCRIBE_WAIT}s: {summary(hub)}.", hint="See `envfleet logs`.")


async def _record(hub: "Hub", rollout: str) -> Body:
    """For a recovered rollout, whose later lives are named ID.1, ID.2 and so on, the latest."""
    answers = await hub.ask_all("record", {"rollout": rollout})
    records = [answer["record"] for answer in answers.values() if answer["record"]]
    records = records or [record for record in hub.lost if record["id"] == rollout]
    if not records:
        raise FleetError(
            f"No node has a record of rollout {rollout[:64]!r}.", hint="Nodes keep only recent ones.", reason="unknown"
        )
    latest: Body = max(records, key=lambda record: record["started"])
    return latest


def _renew(hub: "Hub", rollouts: list[str]) -> None:
    by_node: defaultdict[Member | None, list[str]] = defaultdict(list)
    for rollout in rollouts:
        by_node[hub.placed.get(rollout)].append(rollout)
    unplaced = by_node.pop(None, [])
    for member in list(hub.members.values()):
        if theirs := by_node.get(member, []) + unplaced:
            member.send("renew", "", "", pack({"rollouts": theirs}), ignore)
