"""The faults of the coding episodes, and their order."""

import asyncio
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from chaos import faults
from chaos.processes import alive, send
from chaos.trainer import HANG_SECONDS
from support import eventually


async def kill_node(strike):
    await _destroy(strike.deployment.cloud, [strike.host])


async def kill_all_nodes(strike):
    await _destroy(strike.deployment.cloud, strike.deployment.cloud.hosts)


async def kill_server(strike):
    """One rollout's server, on any node, or a spare. Not what its commands run, since a model may kill that too."""
    servers = await eventually(lambda: asyncio.to_thread(_servers, list(strike.deployment.cloud.agents.values())))
    send([strike.chance.choice(servers)], signal.SIGKILL)


ROUND = [
    kill_all_nodes,
    *[kill_node] * 5,
    kill_server,
    faults.drain_node,
    faults.kill_first_balancer,
    faults.kill_second_balancer,
]


class Storm:
    """Runs one fault at a time, each until all nodes serve again. It has the methods of `chaos.storm.Storm`."""

    def __init__(self, deployment, trainer, journal, tally, seed):
        self._deployment, self._trainer, self._journal, self._tally = deployment, trainer, journal, tally
        self._chance = random.Random(seed)
        rounds = (self._chance.sample(ROUND, len(ROUND)) for _ in itertools.count())
        # However short the run, it has the worst fault.
        self._schedule = itertools.chain([kill_all_nodes], itertools.chain.from_iterable(rounds))
        self._under_way = asyncio.Lock()
        self._struck = Counter()
        self._failed = False

    async def reserve(self):
        await self._under_way.acquire()
        fault, chance = next(self._schedule), random.Random(self._chance.random())
        host = chance.choice(self._deployment.cloud.hosts)
        return fault, faults.Strike(self._deployment, None, host, None, chance.uniform(0.5, 2), chance)

    async def run(self, fault, strike):
        try:
            if not self._failed:
                await self._run(fault, strike)
        except Exception as error:
            self._failed = True
            traceback.print_exc()
            self._tally.fail("failed_faults", f"{fault.__name__} on {strike.host.name}: {error!r}")
        finally:
            self._under_way.release()

    def report(self):
        return {"faults": dict(sorted(self._struck.items()))}

    async def _run(self, fault, strike):
        await self._wait_for_moment(strike.chance)
        print(time.strftime("%X"), f"{fault.__name__} ({strike.host.name})", file=sys.stderr)
        serves_mcp = fault is faults.kill_first_balancer
        async with self._trainer.mcp_calls.none() if serves_mcp else contextlib.nullcontext():
            await fault(strike)
            for host in self._deployment.cloud.hosts:
                await self._deployment.wait_until_serving(host)
        self._struck[fault.__name__] += 1

    async def _wait_for_moment(self, chance):
        """It is counted in commands, so that the episodes are as far along on a slow machine as on a fast one."""
        due = self._journal.commands_finished + chance.randrange(16, 40)
        await eventually(lambda: self._journal.commands_finished >= due or not self._trainer.playing, HANG_SECONDS)
        await asyncio.sleep(chance.uniform(0, 0.2))


async def _destroy(cloud, hosts):
    """Kill the hosts' agents at one moment, and delete their folders, so that no replacement can find anything."""
    agents = [cloud.agents[host] for host in hosts]
    # In a thread, since the episodes would otherwise come to rest meanwhile, and no command would be in flight.
    families = await asyncio.to_thread(lambda: [agent.family() for agent in agents])
    for agent in agents:
        agent.told_to_end = True
    send([family[0] for family in families], signal.SIGKILL)
    folders = [cloud.folder_of(host).rename(f"{cloud.folder_of(host)}.dead") for host in hosts]
    await eventually(lambda: not any(alive(family) for family in families))
    mounts = Path("/proc/self/mountinfo").read_text()
    assert not any(str(folder) in mounts for folder in folders), "A dead node has left a mount in its folder."
    await asyncio.to_thread(subprocess.run, ["rm", "-rf", "--one-file-system", *folders], check=True)


def _servers(agents):
    """A server is a child of a fork server, whose command line it keeps, and marks itself as a box's process."""
    found = []
    for agent in agents:
        for process in agent.family():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                parent = process.parent()
                if _is_in_box(process) and not _is_in_box(parent) and process.cmdline() == parent.cmdline():
                    found.append(process)
    return found


def _is_in_box(process):
    return Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
