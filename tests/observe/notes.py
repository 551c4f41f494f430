"""Stands in for a controller, towards a balancer that has none."""

from envfleet.wire.messages import Configure, NodeAddress
from envfleet.wire.status import ControllerNotes, CostStatus
from rig import ask


async def report_cost(fleet, **cost):
    """Tell the balancer what the fleet has cost, and name each of its nodes by the id that it reports."""
    nodes = [NodeAddress(node["id"], node["url"]) for node in (await fleet.status())["nodes"]]
    await ask(fleet, Configure(nodes, ControllerNotes(cost=CostStatus(**cost))))
