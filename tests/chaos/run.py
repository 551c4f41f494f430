"""Play rollouts on a fleet while breaking it, and print a report as JSON. Needs Linux, root and iproute2.

From tests/: python -m chaos.run --rollouts 10000 --seed 1
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos.faults import FAULTS, kill_balancer
from chaos.hosts import Hosts
from chaos.workload import Journal, Workload
from envfleet import FleetError
from envfleet.client import Fleet
from envfleet.client.connection import Session
from support import eventually

NODES, SERVERS, IN_FLIGHT = 4, 10, 24
LEASE_SECONDS = 60
MUST_BE_ZERO = (
    *("wrong_rewards", "wrong_results", "calls_applied_twice", "calls_never_run", "hangs"),
    *("leaked_slots", "leaked_processes", "leaked_workspaces"),
)


class Storm:
    """Faults come in shuffled rounds of every kind, paced by rollouts played, so a slow machine sees as many."""

    def __init__(self, hosts, options):
        self.hosts, self.options = hosts, options
        self.struck = Counter()
        self._chance = random.Random(options.seed)
        self._kinds = itertools.chain.from_iterable(
            self._chance.sample(FAULTS, len(FAULTS)) for _ in itertools.repeat(None)
        )
        self._at_once = asyncio.Semaphore(3)
        self._locks = {server.name: asyncio.Lock() for server in hosts.servers}

    async def strike(self, tasks):
        """Returns once the fault has begun. The rest of the work goes on meanwhile."""
        fault, node = next(self._kinds), self._chance.choice(self.hosts.nodes)
        # Half are brief. The others may outlast every deadline at which a node is given up.
        seconds = self._chance.uniform(0.2, self._chance.choice([3, self.options.longest]))
        chance = random.Random(self._chance.random())
        await self._at_once.acquire()
        free = (each for each in (node, *self.hosts.nodes) if not self._locks[each.name].locked())
        node = next(free)
        lock = self._locks["balancer" if fault is kill_balancer else node.name]
        await lock.acquire()

        async def run():
            print(f"{time.strftime('%X')} {fault.__name__} {node.name} {seconds:.1f}s", file=sys.stderr)
            if fault is not kill_balancer:
                await node.revive()
            hit = await fault(self.hosts, node, chance, seconds)
            self.struck[fault.__name__] += hit
            lock.release()
            self._at_once.release()

        tasks.create_task(run())


async def play(workload, storm, options):
    room = asyncio.Semaphore(IN_FLIGHT)
    async with asyncio.TaskGroup() as tasks:
        for number in range(1, options.rollouts + 1):
            await room.acquire()
            tasks.create_task(workload.play(number)).add_done_callback(lambda _: room.release())
            if number % options.every == 0 and number < options.rollouts:
                await storm.strike(tasks)


async def settle(condition):
    """Wait for calm, for as long as an abandoned lease can last. What is left after that is counted, not raised."""
    with contextlib.suppress(AssertionError):
        await eventually(condition, timeout=2 * LEASE_SECONDS)


async def idle(fleet):
    status = await fleet.status()
    return (status["slots"], status["busy"], status["waiting"]) == (NODES * SERVERS, 0, 0)


async def fill(fleet, hosts):
    """How many slots can really be held at once, whatever the status says, and how many processes that takes."""

    async def hold():
        with contextlib.suppress(FleetError):
            return await fleet.rollout({"first": "fill"}, wait=60)

    held = [rollout for rollout in await asyncio.gather(*(hold() for _ in range(NODES * SERVERS))) if rollout]
    processes = hosts.processes()
    await asyncio.gather(*(rollout.close() for rollout in held))
    return len(held), processes


async def leaks(fleet, hosts, allowed):
    """`allowed` is the number of processes that the full fleet had before any fault."""

    async def whole():
        await asyncio.gather(*(node.revive() for node in hosts.nodes))
        return await idle(fleet)

    await settle(whole)
    usable, _ = await fill(fleet, hosts)
    await settle(lambda: not hosts.strays() and not hosts.workspaces() and hosts.processes() <= allowed)
    strays, surplus, workspaces = hosts.strays(), max(hosts.processes() - allowed, 0), hosts.workspaces()
    status = await fleet.status()
    await fleet.close()
    await hosts.stop()
    await settle(lambda: not hosts.strays())
    return {
        "leaked_slots": NODES * SERVERS - usable + status["waiting"],
        "leaked_processes": len(strays | hosts.strays()) + surplus,
        "leaked_workspaces": len(workspaces),
        "logged_tracebacks": sum(server.log.read_text().count("Traceback (most recent") for server in hosts.servers),
        "nodes_found_dead": sum(node.revivals for node in hosts.nodes),
        "sandboxed": all(node["sandbox"]["namespaces"] for node in status["nodes"]),
    }


async def chaos(hosts, pipe, options):
    journal = Journal(pipe)
    await hosts.start()
    session = Session(hosts.url, secret=hosts.secret)
    await session.start()
    fleet = Fleet(session)
    await eventually(lambda: idle(fleet))
    _, processes = await fill(fleet, hosts)
    workload, storm, started = Workload(fleet, options.seed), Storm(hosts, options), time.monotonic()
    await play(workload, storm, options)
    return {
        "rollouts": options.rollouts,
        "seed": options.seed,
        "seconds": round(time.monotonic() - started),
        "slowest_rollout_seconds": round(workload.slowest),
        "faults": dict(sorted(storm.struck.items())),
        **workload.counts,
        "unfinished": workload.unfinished,
        **await leaks(fleet, hosts, processes),
        **journal.audit(workload.undisturbed),
        "problems": workload.problems[:20],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=50, help="rollouts from one fault to the next")
    parser.add_argument("--longest", type=float, default=45, help="seconds that a freeze or partition may last")
    parser.add_argument("--recovery", choices=["replay", "none"], default="replay")
    parser.add_argument("--sandbox", choices=["auto", "none"], default="auto")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the servers' logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.logs or Path(scratch)).resolve()
        pipe = folder / "outside" / "journal"
        pipe.parent.mkdir(parents=True)
        spec = {"name": "chaos", "servers_per_node": SERVERS, "lease_timeout": LEASE_SECONDS}
        spec |= {"recovery": options.recovery, "sandbox": options.sandbox}
        spec |= {"readable": [str(pipe.parent)], "envs": {"JOURNAL": str(pipe)}}
        with contextlib.closing(Hosts(folder, NODES, spec)) as hosts:
            report = asyncio.run(chaos(hosts, pipe, options))
    print(json.dumps(report, indent=1))
    enough = options.recovery == "none" or report["finished"] >= 0.999 * options.rollouts
    return 0 if enough and not any(report[name] for name in MUST_BE_ZERO) else 1


if __name__ == "__main__":
    sys.exit(main())
