"""The faults of the coding episodes, and their order."""

import asyncio
import contextlib
import itertools
import math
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
from chaos.coding.episodes import COMMANDS
from chaos.processes import alive, command_of, send
from chaos.trainer import HANG_SECONDS
from support import eventually


async def kill_node(strike):
    await _destroy(strike.deployment.cloud, [strike.host])


async def kill_all_nodes(strike):
    await _destroy(strike.deployment.cloud, strike.deployment.cloud.hosts)


async def kill_servers(strike):
    """Half of a node's servers, in use or not. Not what their commands run, since a model may kill that too."""
    servers = await eventually(lambda: asyncio.to_thread(_servers, strike.agent))
    send(strike.chance.sample(servers, math.ceil(len(servers) / 2)), signal.SIGKILL)


ROUND = [
    kill_all_nodes,
    *[kill_node] * 5,
    kill_servers,
    faults.drain_node,
    faults.kill_first_balancer,
    faults.kill_second_balancer,
]


class Storm:
    """Runs one fault at a time, each until all nodes serve again. It has the methods of `chaos.storm.Storm`."""

    def __init__(self, deployment, trainer, journal, tally, seed, every):
        self._deployment, self._trainer, self._journal, self._tally = deployment, trainer, journal, tally
        self._commands_per_fault = every * COMMANDS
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
        seconds = chance.uniform(0.5, 2)
        return fault, faults.Strike(self._deployment, None, self._deployment.cloud.hosts[0], None, seconds, chance)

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
        strike.host = strike.chance.choice(await asyncio.to_thread(self._hosts_in_use) or self._deployment.cloud.hosts)
        print(time.strftime("%X"), f"{fault.__name__} ({strike.host.name})", file=sys.stderr)
        serves_mcp = fault is faults.kill_first_balancer
        async with self._trainer.mcp_calls.none() if serves_mcp else contextlib.nullcontext():
            await fault(strike)
            for host in self._deployment.cloud.hosts:
                await self._deployment.wait_until_serving(host)
        self._struck[fault.__name__] += 1

    async def _wait_for_moment(self, chance):
        """It is counted in commands, so that the episodes are as far along on a slow machine as on a fast one."""
        due = self._journal.commands_finished + chance.uniform(0.1, 0.9) * self._commands_per_fault
        await eventually(lambda: self._journal.commands_finished >= due or not self._trainer.playing, HANG_SECONDS)
        await asyncio.sleep(chance.uniform(0, 0.2))

    def _hosts_in_use(self):
        cloud = self._deployment.cloud
        return [host for host in cloud.hosts if _runs_a_shell(cloud.agents[host])]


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


def _runs_a_shell(agent):
    return any(command and command[0].endswith("bash") for command in map(command_of, agent.family()))


def _servers(agent):
    """A server is a child of a fork server, whose command line it keeps, and marks itself as a box's process."""
    found = []
    for process in agent.family():
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            parent = process.parent()
            if parent and _is_in_box(process) and not _is_in_box(parent) and process.cmdline() == parent.cmdline():
                found.append(process)
    return found


def _is_in_box(process):
    return Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
