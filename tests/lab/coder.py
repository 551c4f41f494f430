"""Run inside the lab: `coder.py FLEET COUNT GATE` plays that many coding episodes at once, and prints what each saw.

No command's output repeats. Halfway, each episode makes GATE.NUMBER and goes on with short commands until GATE exists.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import envfleet

REPO = Path(__file__).parents[2] / "examples" / "coding" / "repo"
BUG = "return [share] * people"
FIX = "return [share + (person < cents % people) for person in range(people)]"
TEST = "cd repo && python -m unittest 2>&1 | tail -3"


class Episode:
    def __init__(self, rollout):
        self.rollout, self.seen, self.longest = rollout, [], 0.0

    async def run(self, command):
        """Each output is also added to a file, so a command that ran twice or was forgotten shows there."""
        began = time.monotonic()
        line = f"{{ ({command}); mktemp; date +%s.%N; }} | tee -a history"
        self.seen.append((await self.rollout.call("bash", {"command": line})).text)
        self.longest = max(self.longest, time.monotonic() - began)
        return self.seen[-1]


async def play(fleet, number, gate):
    async with fleet.rollout() as rollout:
        episode, first_node = Episode(rollout), rollout.node
        await rollout.upload(REPO, "repo")
        await rollout.call("add", {"n": number})
        failing = await episode.run(TEST)
        for command in ("ls -l repo", "ln -s repo/billing link", "rm repo/README.md", "mkdir empty"):
            await episode.run(command)
        await rollout.call("edit", {"path": "repo/billing/shares.py", "old": BUG, "new": FIX})
        Path(f"{gate}.{number}").touch()
        while not Path(gate).exists():
            await episode.run("sleep 1")
        for command in ("ls -l link/", "rmdir empty", "ls -l repo", "ls /tmp | wc -l"):
            await episode.run(command)
        passing = await episode.run(TEST)
        temporary = [line for text in episode.seen for line in text.splitlines() if line.startswith("/tmp/")]
        return {
            "nodes": [first_node, rollout.node],
            "recoveries": rollout.recoveries,
            "commands": len(episode.seen),
            "longest": episode.longest,
            "tests": ["FAILED" in failing, "OK" in passing],
            "history_agrees": (await rollout.read("history")).decode() == "".join(episode.seen),
            "kept_tmp": "[exit code" not in (await rollout.call("bash", {"command": f"ls {' '.join(temporary)}"})).text,
            "rewards": await rollout.reward("", number),
        }


async def main(target, count, gate):
    secret = {"secret": os.environ["ENVFLEET_SECRET"]} if "://" in target else {}
    async with envfleet.connect(target, **secret) as fleet:
        print(json.dumps(await asyncio.gather(*(play(fleet, number, gate) for number in range(1, int(count) + 1)))))


asyncio.run(main(*sys.argv[1:]))
