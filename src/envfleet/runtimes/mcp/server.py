"""A server for a folder of MCP servers. Its reward functions get a process when they are first needed."""

import asyncio
from collections.abc import Callable
from typing import Any

from envfleet import faults
from envfleet.errors import FleetError, RewardError, SpecError, Unsaveable
from envfleet.guest import contract
from envfleet.runtimes.box import Box, Program
from envfleet.runtimes.mcp.client import McpSession, McpWork, call_outcome, refuse_unsendable
from envfleet.runtimes.rpc import JsonLine, RpcProcess, error_in
from envfleet.runtimes.server import EpisodeState, GuestWork, OnOutcome, Outcome, Server, Work, ask_guest, checked
from envfleet.spec import Snapshot
from envfleet.system.tasks import background
from envfleet.wire.access import as_fleet_error


class _LaterWork(Work):
    """A request that no process has yet, or that needs none."""

    def __init__(self) -> None:
        self.started: Work | None = None

    def cancel(self) -> None:
        if self.started is not None:
            self.started.cancel()

    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        if self.started is None:
            done()
        else:
            self.started.interrupt(since, done)


class McpFolderServer(Server):
    """A process for each MCP server of the folder, and one more, the scorer, for its reward functions."""

    def __init__(self, box: Box, tools: dict[str, Program], rewards: Program | None) -> None:
        super().__init__(box)
        self._programs, self._rewards = tools, rewards
        self._sessions: dict[str, McpSession] = {}
        self._scorer: asyncio.Task[RpcProcess] | None = None
        self._setups: dict[str, contract.Setup] = {}  # Each rollout's, until the scorer has had it.
        self._reward_faults: dict[str, Outcome] = {}  # What the tools met while a rollout's reward called them.

    async def start(self) -> None:
        await self.box.start()
        for name, program in self._programs.items():
            self._sessions[name] = McpSession(name, await self._run(program))
        for session in self._sessions.values():
            await session.open()

    async def describe(self) -> dict[str, Any]:
        listed = await self._listing("tools")
        schemas = [tool[key] for tool in listed for key in ("inputSchema", "outputSchema") if key in tool]
        tools = [
            {
                "name": tool["name"],
                "description": tool.get("description"),
                "input_schema": tool.get("inputSchema") or {"type": "object"},
                "order": "concurrent",
            }
            for tool in listed
        ]
        scorer = await ask_guest(await self._started_scorer(), {"method": "describe"}) if self._rewards else {}
        return {"tools": tools, "system_prompt": scorer.get("system_prompt"), "schemas": schemas}

    def request(self, request: contract.EpisodeRequest, on_outcome: OnOutcome) -> Work:
        if request["method"] == "call":
            session, name = self._route(request["tool"])
            params = {"name": name, "arguments": request["args"]}
            if (refusal := refuse_unsendable(params)) is None:
                return McpWork(session, params, lambda reply: on_outcome(call_outcome(reply)))
            on_outcome(Outcome(refusal))
        elif request["method"] == "setup":
            self._setups[request["rollout"]] = request
            on_outcome(Outcome())
        elif request["method"] == "close" and self._setups.pop(request["rollout"], None) is not None:
            on_outcome(Outcome())
        elif request["method"] == "ask":
            on_outcome(Outcome(fault=SpecError("An environment of MCP servers takes only calls and rewards.")))
        else:
            work = _LaterWork()
            background(self._send_to_scorer(request, on_outcome, work))
            return work
        return _LaterWork()

    def forget(self, rollout: str) -> None:
        if self._setups.pop(rollout, None) is None and self._scorer is not None:
            self._scorer.result().send(contract.Forget(forget=rollout))

    async def save(self, rollout: str, declared: Snapshot) -> dict[str, bytes]:
        if not declared.files_only:
            raise Unsaveable("an MCP server's memory cannot be saved, and the spec has no `snapshot.files_only`")
        return await super().save(rollout, declared)

    async def _save_episode(self, rollout: str, declared: Snapshot) -> EpisodeState:
        return EpisodeState({}, mapped=None)

    async def _resume_episode(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        self._setups[setup["rollout"]] = setup

    def _route(self, name: str) -> tuple[McpSession, str]:
        """With several servers a tool is named `SERVER_TOOL`. The first server answers for unknown names."""
        if len(self._sessions) > 1:
            for server in sorted(self._sessions, key=len, reverse=True):
                if name.startswith(f"{server}_"):
                    return self._sessions[server], name[len(server) + 1 :]
            name = f"unprefixed:{name}"
        return next(iter(self._sessions.values())), name

    async def _listing(self, what: str) -> list[dict[str, Any]]:
        several = len(self._sessions) > 1
        return [
            item | {"name": f"{server}_{item['name']}"} if several else item
            for server, session in self._sessions.items()
            for item in await session.listing(what)
        ]

    async def _started_scorer(self) -> RpcProcess:
        async def start(program: Program) -> RpcProcess:
            process = await self._run(program)
            process.on_request = lambda message: background(self._relay(process, message))
            return process

        if self._rewards is None:
            raise RewardError("The environment has no reward_fn.py.", hint="Add one that defines `reward_functions`.")
        if self._scorer is None or (self._scorer.done() and self._scorer.exception()):
            self._scorer = background(start(self._rewards))
        return await asyncio.shield(self._scorer)

    async def _send_to_scorer(self, request: contract.EpisodeRequest, on_outcome: OnOutcome, work: _LaterWork) -> None:
        def finish(outcome: Outcome) -> None:
            # A reward function may have caught the fault and scored 0, so the fault stands in place of its scores.
            on_outcome(self._reward_faults.pop(request["rollout"], outcome))

        try:
            scorer = await self._started_scorer()
        except Exception as error:
            on_outcome(Outcome(fault=as_fleet_error(error)))
            return
        if setup := self._setups.pop(request["rollout"], None):
            GuestWork(scorer, setup, lambda _: None)
        self._reward_faults.pop(request["rollout"], None)  # It came after an earlier reward had timed out.
        work.started = GuestWork(scorer, request, finish)

    async def _relay(self, scorer: RpcProcess, message: JsonLine) -> None:
        """Answer a request from a reward function's `mcp_client`."""
        request = checked(message, contract.McpRequest)
        try:
            reply = await self._for_reward(request["method"], request["params"])
        except FleetError as error:
            self._reward_faults.setdefault(request["rollout"], Outcome(fault=error))
            reply = {"error": {"message": str(error)}}
        result, said = reply.get("result"), str(error_in(reply).get("message"))
        scorer.send(contract.McpReply(answers=request["id"], result=result, message=said))

    async def _for_reward(self, method: str, params: dict[str, Any]) -> JsonLine:
        what, _, verb = method.partition("/")
        if verb == "list":
            return {"result": {what: await self._listing(what)}}
        if what == "resources":
            replies = [await session.ask(method, params) for session in self._sessions.values()]
            return next((reply for reply in replies if "result" in reply), replies[0])
        session, name = self._route(str(params["name"]))
        params = params | {"name": name}
        if what != "tools":
            return await session.ask(method, params)
        if (refusal := refuse_unsendable(params)) is None:
            outcome = call_outcome(reply := await session.ask(method, params))
            if outcome.fault is not None:
                raise faults.reported_by_environment(outcome.fault) if outcome.reported else outcome.fault
            if "result" in reply:
                return reply
            refusal = outcome.result
        return {"result": {"content": refusal["content"], "isError": True}}
