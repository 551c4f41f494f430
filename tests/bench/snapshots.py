"""What `recovery: snapshot` costs a coding episode on a large checkout. It needs root, and prints its figures as JSON.

`python -m bench.snapshots --help` has options for a smaller run.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import conftest  # noqa: F401  It names the cache that has crun.
from bench import checkout, meter
from chaos.coding import programs, stores
from chaos.coding.programs import GIT_COMMIT, PYTEST, WHEEL
from images import bases
from rig import Rig, port_of
from support import eventually

GROUP = 8
NEW_TEST = "from shop.prices0 import total\n\ndef test_many():\n    assert total(1000) == 10_000\n"


class Side:
    """A fleet with one kind of box and one kind of recovery. `source` is the checkout, unless its image has it."""

    def __init__(self, rig, fleet, source):
        self.rig, self.fleet, self._source = rig, fleet, source
        self.stores = stores.Stores(rig.folder)

    @contextlib.asynccontextmanager
    async def played(self):
        """A rollout that has played the whole episode, and is still open."""
        async with self.fleet.rollout() as rollout:
            if self._source:
                await rollout.upload(self._source, ".")
            for tool, args, expected in steps("--target packages" if self._source else ""):
                text = (await rollout.call(tool, args)).text
                assert expected in text and "[exit code" not in text, (args, text)
            assert (await rollout.reward("", PYTEST))["passed"] == checkout.TESTS + 1
            yield rollout

    async def episode_seconds(self):
        os.sync()
        await meter.settle()
        started = time.perf_counter()
        async with self.played():
            pass
        return time.perf_counter() - started

    async def first_episode_seconds(self):
        await eventually(lambda: not self.stores.size())
        return await self.episode_seconds()


def steps(place):
    """The episode's calls, each with text that its result has to hold."""

    def bash(command, expected=""):
        return "bash", {"command": command, "timeout": 240}, expected

    return [
        bash("ls; git log --oneline", "Begin"),
        bash("git status", "working tree clean"),
        bash(f"python -m pip install --no-index --disable-pip-version-check {place} {WHEEL}", "installed rounding"),
        bash(f"{PYTEST} --tb=short || true", f"{checkout.TESTS_PER_MODULE - 1} failed"),
        bash("git grep -n 'rounding.down(count'", "prices0.py"),
        ("read", {"path": "tests/test_prices0.py"}, "test_1"),
        ("read", {"path": "shop/prices0.py"}, "count + 10"),
        ("edit", {"path": "shop/prices0.py", "old": "count + 10", "new": "int(count) * 10"}, ""),
        bash(f"{PYTEST} tests/test_prices0.py", f"{checkout.TESTS_PER_MODULE} passed"),
        ("write", {"path": "tests/test_many.py", "content": NEW_TEST}, ""),
        bash(PYTEST, f"{checkout.TESTS + 1} passed"),
        bash("git diff", "+    return rounding.down(int(count) * 10"),
        bash("git add -A; git status --short", "A  tests/test_many.py"),
        bash(f"{GIT_COMMIT} -m Multiply; git log --oneline", "Multiply"),
    ]


async def in_turns(sides, measure, rounds):
    """The median of `measure` for each side, and their ratio. The side that goes first alternates too."""
    figures = {name: [] for name in sides}
    for number in range(rounds):
        for name in sorted(sides, reverse=number % 2):
            figures[name].append(await measure(name))
    medians = {name: statistics.median(each) for name, each in figures.items()}
    return medians | {"ratio": medians["snapshot"] / medians["none"]}


async def store_mb(side):
    """With one rollout, and with a group, each at its episode's end."""
    sizes = {}
    async with contextlib.AsyncExitStack() as group:
        for count in range(1, GROUP + 1):
            await group.enter_async_context(side.played())
            sizes[count] = side.stores.size() / 1e6
    assert sizes[1], "The store is not where this looks for it."
    return {"1": sizes[1], str(GROUP): sizes[GROUP]}


async def recovery_seconds(side):
    """From the SIGKILL of a rollout's node until the rollout has answered a call. The node is then replaced."""

    async def all_ready():
        return [node["state"] for node in (await side.fleet.status())["nodes"]] == ["ready"] * len(side.rig.node_urls)

    await eventually(all_ready)
    async with side.played() as rollout:
        listed = next(node for node in (await side.fleet.status())["nodes"] if node["id"] == rollout.node)
        agent = next(node for node in side.rig.nodes if node.pid == listed["pid"])
        os.sync()
        await meter.settle()
        started = time.perf_counter()
        agent.kill()
        agent.wait()
        answer = await rollout.call("bash", {"command": "cat tests/test_many.py"})
        seconds = time.perf_counter() - started
        assert (answer.text, rollout.recoveries) == (NEW_TEST, 1), answer
        checked = await rollout.call("bash", {"command": "git status --short; git fsck && echo whole", "timeout": 240})
        assert checked.text == "whole\n", checked
    await asyncio.to_thread(side.rig.start_node, "--port", port_of(listed["url"]))
    return seconds


@contextlib.asynccontextmanager
async def launched(folder, source, **spec):
    os.environ["ENVFLEET_HOME"] = str(folder / "home")
    spec |= programs.for_forked_boxes() | {"sandbox": "required", "servers_per_node": GROUP}
    with Rig(folder, programs.ENVIRONMENT, **spec) as rig:
        async with rig.connect() as fleet:
            yield Side(rig, fleet, source)


async def case(folder, source, rounds, **spec):
    """All the figures of one kind of box."""
    figures = {}
    async with (
        launched(folder / "none", source, recovery="none", **spec) as none,
        launched(folder / "snapshot", source, recovery="snapshot", **spec) as snapshot,
    ):
        sides = {"none": none, "snapshot": snapshot}
        # This also warms both nodes up, and puts the checkout in their caches.
        figures["store MB"] = await store_mb(snapshot)
        await none.episode_seconds()
        figures["first s"] = await in_turns(sides, lambda name: sides[name].first_episode_seconds(), rounds)
        async with none.played() as of_none, snapshot.played() as of_snapshot:
            figures["in a group s"] = await in_turns(sides, lambda name: sides[name].episode_seconds(), rounds)
            held = {"none": of_none, "snapshot": of_snapshot}
            idle = {name: partial(rollout.call, "bash", {"command": "true"}) for name, rollout in held.items()}
            figures["idle call ms"] = await in_turns(sides, lambda name: meter.median_ms(idle[name], 20), rounds)
    async with launched(folder / "two nodes", source, recovery="snapshot", nodes=2, **spec) as side:
        times = [await recovery_seconds(side) for _ in range(rounds)]
    figures["recovery s"] = {"median": statistics.median(times), "worst": max(times)}
    print(folder.name, json.dumps(figures), file=sys.stderr, flush=True)
    return figures


async def main(folder, options):
    source = folder / "layer" / "app"
    checkout.make(source, options.files)
    (source / WHEEL).write_bytes(programs.wheel())
    sizes = [file.stat().st_size for file in source.rglob("*") if file.is_file()]
    figures = {"checkout": {"files": len(sizes), "MB": sum(sizes) / 1e6}}
    os.environ["ENVFLEET_CACHE"] = str(bases.new_cache(folder / "cache"))
    if "forked" in options.boxes:
        figures["forked"] = await case(folder / "forked", source, options.rounds)
    if "image" in options.boxes:
        with bases.Registry(folder / "registry") as registry:
            image = registry.push("checkout", *bases.python(), source.parent, config=programs.IMAGE_CONFIG)
            figures["image"] = await case(folder / "image", None, options.rounds, image=image)
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--boxes", nargs="+", choices=["forked", "image"], default=["forked", "image"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that its gigabytes are removed.
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), parser.parse_args()))
