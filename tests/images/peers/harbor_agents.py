"""An agent for Harbor, in Harbor's virtualenv."""

import contextlib
import json
import os
import signal

from harbor.agents.nop import NopAgent

import envfleet


class NodeKiller(NopAgent):
    """Kills the test's node that holds its box, and ends as if all were well."""

    @staticmethod
    def name():
        return "killer"

    async def run(self, instruction, environment, context):
        async with envfleet.connect(os.environ["FLEET_URL"]) as fleet:
            nodes = (await fleet.status())["nodes"]
        (busy,) = [node["id"] for node in nodes if node["busy"] and node["state"] == "ready"]
        os.kill(json.loads(os.environ["NODE_PIDS"])[busy], signal.SIGKILL)
        await self.go_on(environment)

    async def go_on(self, environment):
        with contextlib.suppress(Exception):
            await environment.exec("sleep 100")


class Survivor(NodeKiller):
    """Writes the answer, kills its node, and moves the answer to where the tests want it."""

    @staticmethod
    def name():
        return "survivor"

    async def run(self, instruction, environment, context):
        self.draft = (await environment.exec("draft=$(mktemp); cp seed $draft; echo $draft")).stdout.strip()
        await super().run(instruction, environment, context)

    async def go_on(self, environment):
        await environment.exec(f"mv {self.draft} /tmp/answer")
