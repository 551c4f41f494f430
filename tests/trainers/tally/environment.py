"""A counter, with a tool or a ground truth for each thing that can go wrong."""

import asyncio
import os

import envfleet


class Tally(envfleet.Environment):
    system_prompt = "Count with the tools."

    def setup(self, task):
        self.total, self.met = task.get("start", 0), 0
        if "fault" in task:
            raise getattr(envfleet, task["fault"])("The database is down.")
        return task.get("hint")

    @envfleet.tool
    def add(self, n: int) -> int:
        """Add n to the total."""
        self.total += n
        return self.total

    @envfleet.tool
    def echo(self, rollout_id: str = "", tool_name: str = "") -> str:
        """Join the arguments."""
        return rollout_id + tool_name

    @envfleet.tool
    def copy(self, source: str, target: str) -> str:
        """Copy a file in capitals."""
        (self.workspace / target).parent.mkdir(exist_ok=True)
        (self.workspace / target).write_text((self.workspace / source).read_text().upper())
        return "copied"

    @envfleet.tool(concurrent=True)
    async def meet(self) -> str:
        """Return only once a second call has arrived."""
        self.met += 1
        while self.met < 2:
            await asyncio.sleep(0.02)
        return "met"

    @envfleet.tool
    def die(self) -> str:
        """End the server."""
        os._exit(1)

    @envfleet.tool(terminal=True)
    def finish(self) -> str:
        """End the episode."""
        return "finished"

    def reward(self, completion, ground_truth, bonus=None, **extra):
        envfleet.log_env(self.rollout_id, f"total {self.total}, completion {completion!r}")
        if ground_truth == "raise":
            raise ValueError("no such truth")
        return {"match": float(self.total == ground_truth), **({"bonus": bonus} if bonus else {})}

    def group_reward(self, rollout_ids, completions, ground_truths, **extra):
        return [{"shortest": float(len(each) == min(map(len, completions)))} for each in completions]
