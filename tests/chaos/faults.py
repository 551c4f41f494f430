"""The faults. Each strikes and undoes what the fleet is not meant to mend. One that hits nothing raises."""

import asyncio
import contextlib
import random
import signal
from dataclasses import dataclass

from chaos.bystanders import Bystanders
from chaos.deployment import PATIENCE_SECONDS, Balancer, Deployment
from chaos.network import Host
from chaos.processes import alive, descendant, send, started_by_tool
from support import eventually

LONG_SECONDS = 25  # A balancer gives a silent node up after 20 s.


@dataclass
class Strike:
    """One use of a fault: what it is aimed at, and for how long. No other fault has its host meanwhile."""

    deployment: Deployment
    bystanders: Bystanders
    host: Host
    balancer: Balancer  # For the faults that may hit either.
    seconds: float
    chance: random.Random

    @property
    def agent(self):
        return self.deployment.cloud.agents[self.host]


async def kill_server(strike):
    """Any three of the agent's descendants: a rollout's server, a spare, a box's init, or their fork server.

    A tool's child is none of these. No one could tell that kill from one by the rollout itself.
    """
    servers = await eventually(lambda: [each for each in strike.agent.family()[1:] if not started_by_tool(each)])
    send(strike.chance.sample(servers, min(len(servers), 3)), signal.SIGKILL)


async def kill_node(strike):
    """The controller has to replace it."""
    await strike.agent.end(signal.SIGKILL)


async def drain_node(strike):
    await strike.agent.end(signal.SIGTERM)


async def freeze_node(strike):
    with _frozen(strike.agent.family()):
        await _outage(strike)


async def partition(strike):
    with strike.host.filtering(incoming="iifname uplink drop", outgoing="oifname uplink drop"):
        await _outage(strike)


async def partition_one_way(strike):
    """Requests still arrive and run. Their replies are dropped."""
    with strike.host.filtering(outgoing="oifname uplink drop"):
        await _outage(strike)


async def cut_node(strike):
    """One balancer's connections to the node."""
    await eventually(lambda: strike.balancer.host.cut_connections_to(strike.host.address))


async def cut_trainer(strike):
    """The trainer's connections to one balancer."""
    await eventually(lambda: strike.deployment.network.home.cut_connections_to(strike.balancer.address))


async def refuse_one_balancer(strike):
    """To one balancer, the node's port seems closed for a moment."""
    async with _sparing_the_other_balancer(strike):
        with strike.host.filtering(incoming=f"ip saddr {strike.balancer.host.address} reject with tcp reset"):
            strike.balancer.host.cut_connections_to(strike.host.address)
            await strike.deployment.wait_until_missed(strike.balancer, strike.host)
            await asyncio.sleep(strike.seconds)


async def silence_one_balancer(strike):
    """No packet passes between one balancer and the node."""
    address = strike.balancer.host.address
    async with _sparing_the_other_balancer(strike):
        with strike.host.filtering(incoming=f"ip saddr {address} drop", outgoing=f"ip daddr {address} drop"):
            await _outage(strike)


async def kill_first_balancer(strike):
    """The controller has to start another."""
    await _kill_and_wait(await strike.deployment.pid_of("balancer"))


async def kill_second_balancer(strike):
    await strike.deployment.second_server.end(signal.SIGKILL)
    await asyncio.sleep(strike.seconds)
    strike.deployment.start_second_balancer()


async def kill_controller(strike):
    """`envfleet up` has to start another, which has to adopt the nodes."""
    agent, pid = strike.agent, await strike.deployment.pid_of("controller")
    await _kill_and_wait(pid)
    await asyncio.sleep(strike.seconds)
    await strike.deployment.up()
    await _wait_for_new_controller(strike.deployment, old=pid)
    assert agent.running(), "The new controller did not keep a healthy node."


async def freeze_controller(strike):
    with _frozen([descendant(await strike.deployment.pid_of("controller"))]):
        await asyncio.sleep(strike.seconds)


FAULTS = [
    kill_server,
    kill_node,
    drain_node,
    freeze_node,
    partition,
    partition_one_way,
    cut_node,
    cut_trainer,
    refuse_one_balancer,
    silence_one_balancer,
    kill_first_balancer,
    kill_second_balancer,
    kill_controller,
    freeze_controller,
]
MAY_BE_LONG = [freeze_node, partition, partition_one_way, silence_one_balancer, freeze_controller]


def needs_alone(fault, balancer):
    """What a fault shares with no other that is under way, besides its host."""
    if fault is kill_first_balancer:
        return {"first", "controller"}  # With no controller, nothing would restart it.
    if fault is kill_second_balancer:
        return {"second"}
    if fault in (kill_controller, freeze_controller):
        return {"controller"}
    if fault in (refuse_one_balancer, silence_one_balancer):
        return {balancer.name}  # Killed meanwhile, it would forget the outage, and the fault would test nothing.
    return set()


@contextlib.contextmanager
def _frozen(processes):
    assert processes, "There is nothing to freeze."
    send(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        send(reversed(processes), signal.SIGCONT)


async def _outage(strike):
    """Let the fault last. A long one also lasts until the balancer has noticed, which shows that it had an effect."""
    await asyncio.sleep(strike.seconds)
    if strike.seconds >= LONG_SECONDS:
        await strike.deployment.wait_until_missed(strike.balancer, strike.host)


@contextlib.asynccontextmanager
async def _sparing_the_other_balancer(strike):
    """Keep a rollout of the other balancer working on the node, until the one that was hit has the node back."""
    deployment = strike.deployment
    other = deployment.second if strike.balancer is deployment.first else deployment.first
    node = await eventually(lambda: deployment.ready_node(other, strike.host))
    async with strike.bystanders.working(other, node):
        # A balancer that connects may learn of every rollout on the node, and so be able to harm the bystander.
        await cut_node(strike)
        await asyncio.sleep(0.5)
        await deployment.wait_until_serving(strike.host)
        yield
        await deployment.wait_until_serving(strike.host)


async def _kill_and_wait(pid):
    process = await asyncio.to_thread(descendant, pid)  # Meanwhile the trainer keeps the process busy.
    process.kill()
    await eventually(lambda: not alive([process]))


async def _wait_for_new_controller(deployment, old):
    async def replaced():
        return await deployment.pid_of("controller") != old

    await eventually(replaced, PATIENCE_SECONDS)
