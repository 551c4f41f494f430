"""Image boxes beside Docker's containers, from one cached Debian image. It needs root, and prints its figures as JSON.

Each side has a network for each box. Docker is driven by its command, as Harbor and others do, and also by its API.
"""

import asyncio
import contextlib
import json
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp

from bench import meter
from bench.docker_engine import engine
from envfleet.spec import SHELL_SERVICE
from images import bases
from images.separate_nodes import SeparateNodes
from rig import Rig

COMMANDS = [f"echo {number}" for number in range(5)]
AT_ONCE = 4
IDLE_BOXES, IDLE_CONTAINERS, IDLE_SECONDS = 1000, 50, 5
ROLLOUTS, NODES = 64, 4


@contextlib.asynccontextmanager
async def ours(fleet):
    async def run(line):
        return (await rollout.exec(["sh", "-c", line])).stdout

    async with fleet.rollout() as rollout:
        yield run


async def printed(*command):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0, command
    return output.decode()


@contextlib.asynccontextmanager
async def by_command(docker):
    name = (await printed(*docker, "run", "--detach", "base", "sleep", "infinity")).strip()
    yield partial(printed, *docker, "exec", name, "sh", "-c")
    await printed(*docker, "rm", "--force", name)


@contextlib.asynccontextmanager
async def by_api(http):
    async def post(path, body=None):
        async with http.post(path, json=body) as response:
            return await response.read()

    async def run(line):
        made = json.loads(await post(f"/containers/{name}/exec", {"Cmd": ["sh", "-c", line], "AttachStdout": True}))
        return (await post(f"/exec/{made['Id']}/start", {}))[8:].decode()  # After the header of its one frame.

    name = json.loads(await post("/containers/create", {"Image": "base", "Cmd": ["sleep", "infinity"]}))["Id"]
    await post(f"/containers/{name}/start")
    yield run
    await http.delete(f"/containers/{name}?force=1")


async def episode(box):
    async with box() as run:
        for line in COMMANDS:
            assert await run(line) == line.removeprefix("echo ") + "\n"


async def first_result_ms(box, count):
    figures = []
    for _ in range(count):
        started = time.perf_counter()
        async with box() as run:
            assert await run("echo up") == "up\n"
            figures.append((time.perf_counter() - started) * 1000)
    return statistics.median(figures)


async def docker_run_ms(docker, count):
    """Until the output of one `docker run` has come, without the time that its container then takes to end."""
    figures = []
    for _ in range(count):
        started = time.perf_counter()
        command = [*docker, "run", "--rm", "base", "sh", "-c", "echo up"]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        assert await process.stdout.readline() == b"up\n"
        figures.append((time.perf_counter() - started) * 1000)
        await process.wait()
    return statistics.median(figures)


def used_mb():
    """All of the machine's memory that is neither free nor a cached file. So all of the kernel's counts."""
    sizes = {name: int(size) for name, size, *_ in map(str.split, Path("/proc/meminfo").read_text().splitlines())}
    used = sizes["MemTotal:"] - sizes["MemFree:"] - sizes["Active(file):"] - sizes["Inactive(file):"]
    # Each core keeps a list of free pages, which MemFree leaves out.
    listed = sum(map(int, re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text())))
    return (used * 1024 - listed * os.sysconf("SC_PAGESIZE")) / 1e6


async def idle(box, count, used_before):
    """The MB for each box that has run a command and waits, and the part of a core that all of them take."""
    opened = []

    async def open_one():
        run = await (each := box()).__aenter__()
        opened.append(each)
        assert await run("echo up") == "up\n"

    try:
        await meter.play(open_one, count, AT_ONCE)
        await meter.settle()
        cpu_before = meter.cpu_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        cores = (meter.cpu_seconds() - cpu_before) / IDLE_SECONDS
        return {"memory": (used_mb() - used_before) / count, "idle_boxes": count, "idle_cores": cores}
    finally:
        await meter.play(lambda: opened.pop().__aexit__(None, None, None), len(opened), AT_ONCE)


async def on_one_node(folder, registry):
    image = registry.push("debian", bases.debian())
    used_before = used_mb()  # So the agent, the balancer and the client count.
    with Rig(folder, SHELL_SERVICE, image=image, servers_per_node=IDLE_BOXES) as rig:
        async with rig.connect() as fleet:
            box = partial(ours, fleet)
            cpu = await meter.cpu_ms(partial(episode, box), 60, AT_ONCE)
            return {"cpu": cpu, "first": await first_result_ms(box, 60), **await idle(box, IDLE_BOXES, used_before)}


async def on_four_nodes(folder, registry):
    """The pulls of an image that no node has. Its rollouts are all open at once, and so take every node's slots."""
    image, all_open = registry.push("cold", bases.debian()), asyncio.Barrier(ROLLOUTS)

    async def rollout():
        async with fleet.rollout(image=image) as opened:
            assert (await opened.exec("echo up")).stdout == "up\n"
            await all_open.wait()

    with SeparateNodes(folder, SHELL_SERVICE, nodes=NODES, servers_per_node=ROLLOUTS // NODES) as rig:
        async with rig.connect() as fleet:
            await meter.play(rollout, ROLLOUTS, ROLLOUTS)
    return {"pulls": registry.pulls(image)}


async def with_docker():
    with engine(bases.debian()) as (docker, socket):
        connector = aiohttp.UnixConnector(socket, force_close=True)
        async with aiohttp.ClientSession("http://docker", connector=connector, raise_for_status=True) as http:
            await meter.settle()
            # First, while the engine holds nothing of earlier containers. No command's process is in this.
            memory = await idle(partial(by_api, http), IDLE_CONTAINERS, used_mb())
            api = {
                "cpu": await meter.cpu_ms(partial(episode, partial(by_api, http)), 12, AT_ONCE),
                "first": await first_result_ms(partial(by_api, http), 15),
            }
        command = {
            "cpu": await meter.cpu_ms(partial(episode, partial(by_command, docker)), 12, AT_ONCE),
            "first": await docker_run_ms(docker, 15),
        }
    return {"Docker": command | memory, "Docker's API": api}


async def main(folder):
    os.environ["ENVFLEET_HOME"] = str(folder)
    with bases.Registry(folder / "registry") as registry:
        figures = await on_one_node(folder / "one", registry) | await on_four_nodes(folder / "four", registry)
    await meter.settle()
    print(json.dumps({"envfleet": figures, **await with_docker()}))


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
