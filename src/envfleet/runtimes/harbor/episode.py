"""One rollout of a Harbor task."""

import asyncio
import enum
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from envfleet import faults
from envfleet.errors import RewardError, RolloutLost, SpecError, Unsaveable
from envfleet.guest import contract
from envfleet.harbor_tasks import files
from envfleet.harbor_tasks.task import SOLUTION_SCRIPT, HarborTask
from envfleet.harbor_tasks.task_set import Choice
from envfleet.harbor_tasks.variables import filled
from envfleet.runtimes.box import Command
from envfleet.runtimes.harbor import readying, rewards, verifier
from envfleet.runtimes.harbor.plans import PlannedTask
from envfleet.runtimes.image import shell_watch
from envfleet.runtimes.image.server import BoxEpisode, ImageServer
from envfleet.system import tree
from envfleet.system.threads import finish_in_thread
from envfleet.wire.messages import Executed

# In seconds. The task's own limits strike first, and these only bound what it leaves open.
MAX_SETUP = 3600.0
MAX_SOLUTION = 3600.0
MARGIN = 600.0  # For copying files, and starting a separate verifier's box.
_SOLUTION = "/solution"
_SOLUTION_LOG = "/logs/agent/oracle.txt"
_TIME_LEFT = "time_left"  # The name of a part.


class _Stage(enum.Enum):
    """Which box is in use."""

    MODEL_BOX = enum.auto()
    CHANGING = enum.auto()
    VERIFIER_BOX = enum.auto()


class HarborEpisode(BoxEpisode):
    """Gives the instruction, lets the model work until its time is up, and then runs the tests.

    `find` gives a task by its name. `available` has what the task's variables are filled from.
    """

    _task: HarborTask

    def __init__(
        self, server: ImageServer, find: Callable[[str], Awaitable[PlannedTask]], available: Mapping[str, str]
    ) -> None:
        super().__init__(server)
        self.timeouts["setup"] = MAX_SETUP
        self._find, self._available = find, available
        self._stage = _Stage.MODEL_BOX
        self._deadline: float | None = None  # By the loop's clock.

    async def setup(self, task: Any) -> Any:
        choice = Choice.of(task)
        await self._take_task(choice)
        await readying.put_files(self.server.box_in_use, self._task.agent)
        await self._wait_for_services()
        if (allowed := self._task.settings.agent.timeout_sec) is not None:
            self._deadline = asyncio.get_running_loop().time() + allowed
        return self._task.instruction if choice.instruction else None

    def save(self) -> dict[str, bytes]:
        """The model's time left, in whole seconds. Time that passes until it is resumed is not the model's."""
        if self._stage is not _Stage.MODEL_BOX:
            raise Unsaveable("its task has gone on to the verifier's own box")
        if self._deadline is None:
            return {}
        return {_TIME_LEFT: b"%d" % max(math.ceil(self._deadline - asyncio.get_running_loop().time()), 0)}

    async def resume(self, task: Any, parts: dict[str, bytes], restarted: bool) -> None:
        await self._take_task(Choice.of(task))
        if restarted:
            try:
                await self._wait_for_services()
            except RolloutLost as error:
                if faults.of(error) is not faults.SETUP:
                    raise
                raise Unsaveable(f"its services did not come back. {error.message.rstrip('. ')}") from None
        if _TIME_LEFT in parts:
            self._deadline = asyncio.get_running_loop().time() + int(parts[_TIME_LEFT])

    async def call(self, tool: str, args: dict[str, Any]) -> contract.ToolResult:
        """Run a tool. Running out of time is the model's doing, so it ends the episode and is no fault."""
        if self._stage is not _Stage.MODEL_BOX:
            return _last_result("The task has been graded, and is over.")
        if self._deadline is None:
            return await super().call(tool, args)
        if (left := self._deadline - asyncio.get_running_loop().time()) > 0:
            deadline, countdown = self._deadline, shell_watch.countdown_of(left, self.server.box_in_use.pids)
            calling = asyncio.ensure_future(super().call(tool, args))
            try:
                if await shell_watch.ends_before(countdown, [calling]):
                    await shell_watch.catch_up(countdown)
                    return calling.result()
            finally:
                # Time that the node took from a call is not the model's.
                self._deadline = max(self._deadline, deadline + countdown.added)
                calling.cancel()
                await asyncio.wait([calling])
        return _last_result(f"The task's time limit of {self._task.settings.agent.timeout_sec:g}s is up.")

    async def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> dict[str, float]:
        task, plan = self._task, self.server.box_in_use.plan.verifier
        if self._stage is _Stage.CHANGING:
            raise RewardError("An earlier reward ended the model's box, and failed before the verifier's was ready.")
        if self._stage is _Stage.MODEL_BOX:
            if plan is not None and self.server.box_in_use.is_grading:
                raise RewardError("`reward_files` cannot reach a separate verifier.", hint="Put them in its tests.")
            await verifier.run_collect_commands(self.server.box_in_use, task)
            if plan is not None and task.verifier is not None:
                self._stage = _Stage.CHANGING
                lacking = await verifier.move_to_own_box(self.server, task, task.verifier, plan)
                self.logs += [f"[The model's box had no {path}.]" for path in lacking]
                self._stage = _Stage.VERIFIER_BOX
        scores, log = await verifier.run_tests(self.server.box_in_use, task)
        self.logs += log.splitlines()
        return scores

    async def solve(self) -> Executed:
        """Run solve.sh as Harbor's oracle does. Its output goes to a file, which what it leaves running may keep."""
        task, box = self._task, self.server.box_in_use
        if task.solution is None:
            raise SpecError(f"Task {task.name} has no solution/{SOLUTION_SCRIPT}.")
        if self._stage is not _Stage.MODEL_BOX:
            raise SpecError(f"Task {task.name} has been graded, and its box is gone.")
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | filled(task.settings.solution.env, self._available)
        draft = box.private_folder() / "solution"
        try:
            await finish_in_thread(
                files.copy_with_script, task.folder / "solution", task.solution, SOLUTION_SCRIPT, draft
            )
            await finish_in_thread(box.files.put_folder, _SOLUTION, str(draft))
        except OSError as error:
            raise RolloutLost(f"The node could not copy the solution: {error}.", reason="no_workspace") from None
        finally:
            await finish_in_thread(tree.remove, str(draft))
        line = f"({_SOLUTION}/{SOLUTION_SCRIPT}) > {_SOLUTION_LOG} 2>&1"
        ran = await box.execute(Command(line, env=variables, timeout=task.settings.agent.timeout_sec or MAX_SOLUTION))
        log = await finish_in_thread(rewards.end_of_log, box.files, _SOLUTION_LOG)
        return Executed(log, ran.stderr, ran.exit_code, ran.timed_out)

    async def _take_task(self, choice: Choice) -> None:
        self._task = (await self._find(choice.name)).task
        settings, plan = self._task.settings, self.server.box_in_use.plan
        grading = settings.verifier.timeout_sec + sum(each.timeout_sec for each in settings.verifier.collect)
        fetching = plan.verifier.image.build_timeout if plan.verifier else 0
        self.timeouts["reward"] = fetching + grading + MARGIN
        self.timeouts["solve"] = (settings.agent.timeout_sec or MAX_SOLUTION) + MARGIN

    async def _wait_for_services(self) -> None:
        if (check := self._task.settings.environment.healthcheck) is not None:
            await readying.wait_until_healthy(self.server.box_in_use, check)
        else:
            await readying.wait_until_settled(self.server.box_in_use)


def _last_result(text: str) -> contract.ToolResult:
    result = contract.tool_error(text)
    result["done"] = True
    return result
