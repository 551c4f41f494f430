"""Tools that hang, fail and give awkward values, on request."""

import asyncio
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import envfleet

HALF = "\ud83d"  # Of an emoji.


class DatabaseDown(envfleet.LimitExceeded):
    """An author's own class."""


def fault(kind, reason=""):
    return (DatabaseDown if kind == "DatabaseDown" else getattr(envfleet, kind))("The database is down.", reason=reason)


def wait_for(gate):
    """The gate is a folder outside the workspace, so the fleet must have no sandbox."""
    Path(gate, "reached").touch()
    while not Path(gate, "open").exists():
        time.sleep(0.02)


class Awkward(envfleet.Environment):
    system_prompt = f"prompt {HALF}"

    def setup(self, task):
        self.task, self.items = task, []
        if "fault" in task:
            raise fault(**task["fault"])
        if "gate" in task:
            wait_for(task["gate"])
        if "die_once" in task and not Path(task["die_once"]).exists():
            Path(task["die_once"]).touch()
            os._exit(3)
        if task.get("die"):
            os._exit(3)
        return task.get("observation")

    @envfleet.tool
    def sleep(self, seconds: float):
        time.sleep(seconds)
        return "slept"

    @envfleet.tool
    async def async_sleep(self, seconds: float):
        await asyncio.sleep(seconds)
        return "slept"

    @envfleet.tool
    def child(self, seconds: float):
        return f"exit {subprocess.call(['sleep', str(seconds)])}"

    @envfleet.tool
    def child_then_append(self):
        subprocess.run(["sleep", "1000"], check=False)
        self.items.append("late")

    @envfleet.tool
    async def async_child(self, seconds: float):
        process = await asyncio.create_subprocess_exec("sleep", str(seconds))
        return f"exit {await process.wait()}"

    @envfleet.tool
    def append(self, item: str, ballast: str = "", reply_size: int = 0):
        """Give all the items so far, padded with spaces."""
        self.items.append(item)
        return "".join(self.items).ljust(reply_size)

    @envfleet.tool
    def append_and_wait(self, item: str):
        self.items.append(item)
        (self.workspace / "started").touch()
        while not (self.workspace / "go").exists():
            time.sleep(0.02)

    @envfleet.tool
    def wait_at(self, gate: str):
        wait_for(gate)
        return "passed"

    @envfleet.tool
    def start_daemon(self):
        """A process with a child cannot be copied, so a fork must replay."""
        self.daemon = subprocess.Popen(["sleep", "999"])

    @envfleet.tool
    def files(self):
        return sorted(os.listdir(self.workspace))

    @envfleet.tool
    def die(self):
        os._exit(3)

    @envfleet.tool
    def show(self, value: Any = None):
        return ascii(value)

    @envfleet.tool
    def show_task(self):
        return ascii(self.task)

    @envfleet.tool
    def echo(self, value: Any):
        """Give the value back."""
        envfleet.log_env(self.rollout_id, str(value))
        return value

    @envfleet.tool
    def complain(self, text: str, is_fault: bool = False):
        raise envfleet.FleetError(text) if is_fault else ValueError(text)

    @envfleet.tool
    def fail(self, kind: str = "FleetError", reason: str = ""):
        raise fault(kind, reason)

    @envfleet.tool
    async def async_fail(self, kind: str, reason: str = ""):
        raise fault(kind, reason)

    @envfleet.tool
    async def fail_in_group(self, kind: str, reason: str = ""):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(999))
            group.create_task(self.async_fail(kind, reason))

    def reward(self, completion, ground_truth, **extra):
        if completion == "child":
            return {"passed": float(subprocess.call(["sleep", "0.02"]) == 0)}
        if completion == "fault":
            raise fault(ground_truth)
        if completion == "show":
            envfleet.log_env(self.rollout_id, ascii(ground_truth))
        if completion == "append and raise":
            self.items.append("r")
            raise ValueError(ground_truth)
        return {"match": float("".join(self.items) == ground_truth)}

    def group_reward(self, rollout_ids, completions, ground_truths, **extra):
        self.items.append("g")
        return [{"length": len(completion)} for completion in completions]
