"""A server with no process of its own: the agent plays its episode, in an image box."""

from collections.abc import Callable
from typing import Any, Protocol

from envfleet.errors import SpecError
from envfleet.guest import contract
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.box_maker import ImageBoxMaker
from envfleet.runtimes.image.boxes import ImageBoxes
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.tools import DESCRIPTIONS, BoxTools
from envfleet.runtimes.server import EpisodeState, OnOutcome, Outcome, Server, Work, no_solution
from envfleet.spec import Snapshot
from envfleet.wire.messages import Executed


class BoxEpisode:
    """An episode that the agent plays. This one is the plain sandbox service: the shell toolset, and no task.

    `timeouts` has the seconds for `setup`, `reward`, `solve` or `call`, where they are not the spec's `call_timeout`.
    """

    def __init__(self, server: "ImageServer") -> None:
        self.server = server
        self.timeouts: dict[str, float] = {}
        self.logs: list[str] = []  # Lines for the rollout's log, which go with the next reply.

    async def setup(self, task: Any) -> Any:
        """Begin the episode in the box, which has started, and give its first observation."""

    def save(self) -> dict[str, bytes]:
        """What it holds outside the box, as parts by name. Raises `Unsaveable` if it cannot go on in another."""
        return {}

    async def resume(self, task: Any, parts: dict[str, bytes], restarted: bool) -> None:
        """In place of `setup`: take up what `save` gave. `restarted` says that services were started again."""

    async def call(self, tool: str, args: dict[str, Any]) -> contract.ToolResult:
        """Run a tool."""
        return await self.server.tools.call(tool, args)

    async def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> dict[str, float]:
        """Scores by name."""
        return {}

    async def solve(self) -> Executed:
        """Play the task's own solution."""
        raise no_solution()


class TaskSet(Protocol):
    """An environment whose tasks each say what their box is, and which the agent plays."""

    system_prompt: str

    async def plan(self, task: Any) -> BoxPlan:
        """The box of a rollout's task. Raises SpecError if there is no such task, or it cannot be played."""

    def episode(self, server: "ImageServer") -> BoxEpisode:
        """A new rollout's episode. Its box has not started yet."""


class ImageServer(Server):
    """One rollout's episode and its image box."""

    box: ImageBoxes

    def __init__(self, maker: ImageBoxMaker, make_episode: Callable[["ImageServer"], BoxEpisode]) -> None:
        super().__init__(ImageBoxes(maker, None, self.died))
        self._episode = make_episode(self)

    @property
    def box_in_use(self) -> ImageBox:
        """The box that commands and files go to."""
        return self.box.in_use

    @property
    def tools(self) -> BoxTools:
        """The shell toolset in that box."""
        assert isinstance(self.box_tools, BoxTools)
        return self.box_tools

    async def replace_box(self, plan: BoxPlan) -> ImageBox:
        """Kill the box in use, and go on in a new one."""
        return await start_image_box(self, plan)

    async def start(self) -> None:
        """There is nothing to start until its rollout has said which image it needs."""

    async def describe(self) -> dict[str, Any]:
        return {"tools": DESCRIPTIONS}

    def timeout_of(self, method: str) -> float | None:
        return self._episode.timeouts.get(method)

    def request(self, request: contract.EpisodeRequest, on_outcome: OnOutcome) -> Work:
        def with_logs(outcome: Outcome) -> None:
            if self._episode.logs:
                outcome.logs, self._episode.logs = {request["rollout"]: self._episode.logs}, []
            on_outcome(outcome)

        self._prepare_for(request)
        return self.start_work(self._play(request), with_logs)

    async def solve(self) -> Executed:
        return await self._episode.solve()

    def forget(self, rollout: str) -> None:
        """It has one rollout, and is stopped with that."""

    async def _save_episode(self, rollout: str, declared: Snapshot) -> EpisodeState:
        return EpisodeState(self._episode.save())

    async def _resume_episode(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        restarted = bool(declared.restart) or (declared.files_only and self.box_in_use.has_entrypoint)
        await self._episode.resume(setup["task"], parts, restarted)

    async def _play(self, request: contract.EpisodeRequest) -> Any:
        if request["method"] == "call":
            return await self._episode.call(request["tool"], request["args"])
        if request["method"] == "setup":
            return await self._episode.setup(request["task"])
        if request["method"] == "reward":
            return await self._episode.reward(request["completion"], request["ground_truth"], request["extra"])
        if request["method"] == "group_reward":
            return [{} for _ in request["rollouts"]]
        if request["method"] == "ask":
            raise SpecError("This environment takes only calls, commands and rewards.")
        return None


async def start_restored_box(server: Server) -> None:
    """As `start_image_box`, for a box that was made earlier and holds a snapshot. Its ENTRYPOINT is not run."""
    assert isinstance(server.box, ImageBoxes)
    await server.box.start_in_use()
    server.box_tools = BoxTools(server.box.in_use)


async def start_image_box(server: Server, plan: BoxPlan) -> ImageBox:
    """Start a box for a server whose box is `ImageBoxes`, and have its shell tools act there."""
    assert isinstance(server.box, ImageBoxes)
    if server.box_tools is not None:
        server.box_tools.close()
    box = await server.box.replace(plan)
    server.box_tools = BoxTools(box)
    return box
