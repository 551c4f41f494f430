"""Honest rollouts, alone and then beside greedy ones, on a node of one core and 1.5 GB. It needs root.

It prints its figures as JSON, and fails if a score or a tool's output differs. Arguments: how many honest rollouts,
and their timeout in seconds.
"""

import asyncio
import itertools
import json
import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import envfleet
from rig import Rig
from small_disk import small_disk
from small_machine import small_machine

HONEST_AT_ONCE, GREEDY_AT_ONCE = 6, 4
MAX_TRIES = 10
GREEDY_SECONDS = 30  # At most, so that every kind has its turn in a short run.
SQUAT = "import socket; s = socket.create_server(('', 8000))\nwhile True: s.accept()[0].sendall(b'wrong')"
# The spec's limits are the defaults, so it is mostly the node that runs out.
GREEDY = {
    "memory, slowly": "python3 -c 'import time; k = [time.sleep(.02) or bytearray(b\"x\") * 2**24 for _ in range(90)]'",
    "memory, at once": "dd if=/dev/zero bs=1400M count=1 | sleep 100",
    "threads": "for i in $(seq 100); do (while :; do :; done) & done; wait",
    "processes": "for i in $(seq 900); do sleep 100 & done; wait",
    "fork bomb": "f() { f | f & }; f; sleep 100",
    "disk": "head -c 400M /dev/zero > big; sleep 100",
    "files": "seq 50000 | xargs touch; sleep 100",
    "unnamed file": "exec 3> big; rm big; head -c 400M /dev/zero >&3; sleep 100",
    "memory-backed file": "head -c 1400M /dev/zero > /dev/shm/big; sleep 100",
    "port": f'python3 -c "{SQUAT}"',
}


def tasks(count):
    """A word to answer with, and a command. Some commands have mistakes, so that scores differ between tasks."""
    chance = random.Random(1)
    for number in range(count):
        word, size = f"word{number}", chance.choice(["2M", "2M", "1M"])
        given = chance.choice([word, word, "mistake"])
        yield word, f"echo {given} > answer.txt; head -c {size} /dev/zero > build.bin; seq 200000 | sort | cksum; ls"


async def play_honestly(fleet, task, timeout, faults):
    """What the model and the tests printed, and its score. After a fault it is played again, as a trainer would."""
    word, command = task
    for _ in range(MAX_TRIES):
        try:
            async with fleet.rollout() as rollout:
                result = await rollout.call("bash", {"command": command, "timeout": timeout})
                scores = await rollout.reward("", word, {"timeout": timeout})
                return [result.text, *rollout.logs], scores["passed"]
        except (envfleet.RolloutLost, envfleet.LimitExceeded) as fault:
            faults[fault.message] += 1
    return None, None


async def play_greedily(fleet, kind, seconds):
    """How it ended."""
    try:
        async with fleet.rollout() as rollout:
            await asyncio.wait_for(rollout.call("bash", {"command": GREEDY[kind], "timeout": 240}), seconds)
    except (envfleet.RolloutLost, envfleet.LimitExceeded) as fault:
        return f"{type(fault).__name__}: {fault.reason}"
    except TimeoutError:
        pass
    return "no fault"


async def compare(fleet, count, timeout):
    every, faults, endings = list(tasks(count)), Counter(), defaultdict(Counter)
    alone = {task: await play_honestly(fleet, task, timeout, faults) for task in every}
    assert not faults, faults
    beside, kinds = [], itertools.cycle(GREEDY)
    # In a short run the tasks are played again until every kind of greedy rollout has had its turn.
    again = itertools.takewhile(lambda _: len(endings) < len(GREEDY), itertools.cycle(every))
    to_play = itertools.chain(every, again)

    async def honest():
        for task in to_play:
            beside.append((task, await play_honestly(fleet, task, timeout, faults)))

    async def greedy():
        while not honest_ones.done():
            kind = next(kinds)
            ending = await play_greedily(fleet, kind, min(timeout, GREEDY_SECONDS))
            endings[kind][ending] += 1

    honest_ones = asyncio.gather(*(honest() for _ in range(HONEST_AT_ONCE)))
    await asyncio.gather(honest_ones, *(greedy() for _ in range(GREEDY_AT_ONCE)))
    different = [(task, result) for task, result in beside if result != alone[task]]
    return {
        "cgroups": (await fleet.status())["nodes"][0]["sandbox"].get("cgroups"),
        "scores alone": Counter(score for _, score in alone.values()),
        "same": count - len({task for task, _ in different}),
        "different": [[alone[task], result] for task, result in different],
        "faults of honest rollouts": faults,
        "greedy": endings,
    }


async def main(count=200, timeout=15):
    with (
        tempfile.TemporaryDirectory() as folder,
        small_machine(memory=1500 * 2**20, threads=1000) as machine,
        small_disk(Path(folder, "n0"), "300m", inodes=20_000) as disk,
    ):
        slots = HONEST_AT_ONCE + GREEDY_AT_ONCE
        rig = Rig(folder, Path(__file__).parent / "coder", servers_per_node=slots, sandbox="required")
        rig.prefix = [*machine.prefix, *disk.prefix, "taskset", "-c", str(max(os.sched_getaffinity(0)))]
        with rig:
            async with rig.connect() as fleet:
                return await compare(fleet, count, timeout)


if __name__ == "__main__":
    figures = asyncio.run(main(*map(int, sys.argv[1:])))
    print(json.dumps(figures))
    sys.exit(bool(figures["different"]))
