"""envfleet's side: a launched fleet with default settings, through its balancer, on Python's own event loop."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

import envfleet
from bench import meter
from support import eventually

HERE = Path(__file__).parent


@contextlib.asynccontextmanager
async def launched(env, nodes=1, **spec):
    async def whole():
        return sum(node["state"] == "ready" for node in (await fleet.status())["nodes"]) == nodes

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ENVFLEET_HOME"] = folder
        Path(folder, "fleet.yaml").write_text(
            json.dumps({"name": "bench", "env": str(HERE / env), "nodes": nodes, **spec})
        )
        async with envfleet.launch(Path(folder, "fleet.yaml")) as fleet:
            await eventually(whole, 600)
            await meter.settle()
            yield fleet


async def processes(fleet):
    """Everything the fleet runs: controller, balancer, agents, fork servers and servers."""
    status = await fleet.status()
    pids = {status["balancer"]["pid"], status["controller"]["pid"], *(node["pid"] for node in status["nodes"])}
    return list(set(meter.family(*map(psutil.Process, pids))) - {psutil.Process()})


async def count(fleet):
    async with fleet.rollout() as rollout:
        for _ in range(5):
            await rollout.call("add", {"n": 1})
        assert await rollout.reward("", 5) == {"match": 1}


async def workdir(big_file):
    async def rollout():
        async with fleet.rollout() as each:
            await each.write("input.txt", "x" * 1000)
            for _ in range(5):
                result = await each.call("add", {"n": 1})
            assert result.text == "5" and await each.reward("5", 5) == {"total": 1, "uploaded": 1}

    async with launched("workdir", servers_per_node=4) as fleet:
        figures = {"cpu": await meter.cpu_ms(rollout, 100, 4)}
        async with fleet.rollout() as one:
            figures["call"] = await meter.median_ms(lambda: one.call("add", {"n": 1}), 3000)
            watched = [psutil.Process(), *await processes(fleet)]
            return figures | await meter.upload(partial(one.upload, big_file), big_file, watched)


async def memory(servers):
    async with launched("workdir", servers_per_node=int(servers)) as fleet:
        rollouts = await asyncio.gather(*(fleet.rollout() for _ in range(int(servers))))  # Each has then started.
        assert len(rollouts) == int(servers)
        return {"memory": meter.pss_mb(await processes(fleet)) / int(servers)}


async def shared():
    async with launched("counter", rollouts_per_server=64, servers_per_node=1) as fleet:
        return {"cpu": await meter.cpu_ms(partial(count, fleet), 5000, 64)}


async def fresh():
    async with launched("counter", servers_per_node=64) as fleet:
        return {"cpu": await meter.cpu_ms(partial(count, fleet), 640, 64)}


async def crowd():
    """16,384 rollouts, all open before any plays."""

    async def play(rollout):
        for _ in range(5):
            await rollout.call("add", {"n": 1})
        return (await rollout.reward("", 5))["match"]

    async with launched("counter", nodes=2, servers_per_node=2, rollouts_per_server=4096) as fleet:
        started = time.monotonic()
        rollouts = await asyncio.gather(*(fleet.rollout() for _ in range(16384)))
        figures = {"open": (await fleet.status())["busy"], "MB": meter.pss_mb(await processes(fleet))}
        figures["right"] = sum(await asyncio.gather(*map(play, rollouts)))
        await asyncio.gather(*(rollout.close() for rollout in rollouts))
        return figures | {"seconds": time.monotonic() - started}


async def endurance():
    """Resident MB in the fleet and its client after each 20,000 of 200,000 rollouts."""
    async with launched("counter", rollouts_per_server=64, servers_per_node=1) as fleet:
        figures = []
        for _ in range(10):
            await meter.play(partial(count, fleet), 20_000, 64)
            resident = sum(each.memory_info().rss for each in [psutil.Process(), *await processes(fleet)])
            figures.append(round(resident / 1e6, 1))
        return {"MB": figures}


async def nodes(many="200"):
    """CPU ms per rollout with 2 nodes and with many, for both kinds of server, at the same 64 in flight."""
    from rig import Rig  # It needs this checkout's private modules, and the other parts also run on the release.

    figures = {}
    for kind, rollouts, spec in (
        ("shared", 5000, {"servers_per_node": 1, "rollouts_per_server": 64}),
        ("fresh", 640, {}),
    ):
        for number in (2, int(many)):
            shape = spec or {"servers_per_node": max(64 // number, 1)}
            with tempfile.TemporaryDirectory() as folder, Rig(folder, HERE / "counter", **shape) as rig:
                while len(rig.nodes) < number:
                    rig.node_urls.append(rig.start_node())
                rig.restart_balancer()
                async with rig.connect() as fleet:
                    figures[f"{kind}, {number}"] = await meter.cpu_ms(partial(count, fleet), rollouts, 64)
    return figures


async def stalls(big_file):
    """One rollout's calls, in ms, while another moves something large. That one has a client of its own."""
    work = {
        "nothing": "time.sleep(3)",
        "uploads": f"for _ in range(3): open({big_file!r}, 'r+b').write(os.urandom(8)); r.upload({big_file!r}, 'f')",
        "8 MiB results": "for _ in range(20): r.call('say', {'text': 'x', 'times': 2**23})",
    }
    figures = {}
    async with launched("../core/probe") as fleet, fleet.rollout() as rollout:
        for name, line in work.items():
            script = (
                f"import os, time, envfleet\nr = envfleet.sync.connect('bench').rollout(); print(flush=True)\n{line}"
            )
            other = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=subprocess.PIPE)
            await other.stdout.readline()
            waits = []
            while other.returncode is None:
                waits.append(await meter.median_ms(lambda: rollout.call("wait_for", {"name": "."}), 1))
                await asyncio.sleep(0.005)
            assert other.returncode == 0
            figures[name] = {"median": statistics.median(waits), "worst": max(waits)}
    return figures


async def start():
    """Seconds, the median of nine."""

    async def run(*args):
        subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)

    commands = {"import envfleet": ("-c", "import envfleet"), "envfleet --help": ("-m", "envfleet", "--help")}
    return {name: await meter.median_ms(partial(run, *args), 9) / 1000 for name, args in commands.items()}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
