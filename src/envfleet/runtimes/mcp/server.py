"""A server for a folder of MCP servers. Its reward functions get a process when they are first needed."""

import asyncio
from dataclasses import dataclass
from typing import Any

from envfleet.errors import FleetError, RewardError, SpecError, to_wire
from envfleet.runtimes.mcp import client
from envfleet.runtimes.rpc import Done, Message, Process
from envfleet.runtimes.server import Server, result_of
from envfleet.runtimes.zygote import Site, Zygote
from envfleet.system.tasks import background
from envfleet.wire.serving import as_fleet_error


@dataclass(slots=True)
class _Ticket:
    connection: client.Connection | None = None
    number: int = 0


class WorkdirServer(Server):
    def __init__(self, site: Site, box: str, tools: dict[str, Zygote], rewards: Zygote | None) -> None:
        super().__init__(site, box)
        self._zygotes, self._rewards = tools, rewards
        self._connections: dict[str, client.Connection] = {}
        self._scorer: asyncio.Task[Process] | None = None
        self._unscored: dict[str, Message] = {}  # Each rollout's setup, until the scorer has had it.

    async def start(self) -> None:
        for name, zygote in self._zygotes.items():
            self._connections[name] = client.Connection(name, await self.spawn(zygote))
        for connection in self._connections.values():
            await connection.open()

    async def describe(self) -> Message:
        listed = await self._listing("tools")
        schemas = [tool[key] for tool in listed for key in ("inputSchema", "outputSchema") if key in tool]
        tools = [
            {"name": tool["name"], "description": tool.get("description") or "", "order": "concurrent"}
            | {"input_schema": tool.get("inputSchema") or {"type": "object"}}
            for tool in listed
        ]
        for connection in self._connections.values():  # What any call imports is then known to the fork server.
            await connection.ask("tools/call", {"name": "envfleet-no-such-tool", "arguments": {}})
        scorer = await result_of(await self._scoring(), "describe", {}) if self._rewards else {}
        return {"tools": tools, "system_prompt": scorer.get("system_prompt", ""), "schemas": schemas}

    def request(self, method: str, params: Message, done: Done) -> _Ticket:
        ticket = _Ticket()
        if method == "call":
            ticket.connection, name = self._route(params["tool"])
            ticket.number = ticket.connection.request(
                "tools/call",
                {"name": name, "arguments": params["args"]},
                lambda reply: done(reply if "fault" in reply else {"result": client.tool_result(reply)}),
            )
        elif method == "setup":
            self._unscored[params["rollout"]] = params
            done({"result": {"observation": None}})
        elif method == "close" and self._unscored.pop(params["rollout"], None) is not None:
            done({"result": {}})
        elif method == "ask":
            done({"fault": to_wire(SpecError("An environment of MCP servers takes only calls and rewards."))})
        else:
            background(self._score(method, params, done, ticket))
        return ticket

    def cancel(self, ticket: _Ticket, age: float | None) -> None:
        if ticket.connection is not None:
            process = ticket.connection.process
            ticket.connection.cancel(ticket.number)
        elif self._scorer is not None and ticket.number:
            process = self._scorer.result()
            process.send({"method": "cancel", "params": {"id": ticket.number}})
        else:
            return
        if age is not None:
            process.zygote.send({"do": "interrupt", "box": process.number, "age": age, "nudge": not ticket.connection})

    def _route(self, name: str) -> tuple[client.Connection, str]:
        """With several servers a tool is named `SERVER_TOOL`. The first server answers for unknown names."""
        if len(self._connections) > 1:
            for server in sorted(self._connections, key=len, reverse=True):
                if name.startswith(f"{server}_"):
                    return self._connections[server], name[len(server) + 1 :]
            name = f"unprefixed:{name}"
        return next(iter(self._connections.values())), name

    async def _listing(self, what: str) -> list[Message]:
        several = len(self._connections) > 1
        return [
            item | {"name": f"{server}_{item['name']}"} if several else item
            for server, connection in self._connections.items()
            for item in await connection.listing(what)
        ]

    async def _scoring(self) -> Process:
        async def start(zygote: Zygote) -> Process:
            process = await self.spawn(zygote)
            process.on_request = lambda message: background(self._relay(process, message))
            return process

        if self._rewards is None:
            raise RewardError("The environment has no reward_fn.py.", hint="Add one that defines `reward_functions`.")
        self._scorer = self._scorer or background(start(self._rewards))
        return await asyncio.shield(self._scorer)

    async def _score(self, method: str, params: Message, done: Done, ticket: _Ticket) -> None:
        try:
            process = await self._scoring()
            if setup := self._unscored.pop(params["rollout"], None):
                process.request("setup", setup, lambda _: None)
            ticket.number = process.request(method, params, done)
        except Exception as error:
            done({"fault": to_wire(as_fleet_error(error))})

    async def _relay(self, scorer: Process, message: Message) -> None:
        """A request from a reward function's `mcp_client`."""
        method, params = message["method"], message["params"]
        try:
            reply = await self._for_reward(method, params)
        except FleetError as error:
            if error.reason == "server_died":
                return  # The rollout is lost. A reward that heard of it might catch it, and score 0.
            reply = {"error": {"message": str(error)}}
        scorer.send({"id": message["id"]} | {key: reply[key] for key in ("result", "error") if key in reply})

    async def _for_reward(self, method: str, params: Any) -> Message:
        what, _, verb = method.partition("/")
        if verb == "list":
            return {"result": {what: await self._listing(what)}}
        if what == "resources":
            replies = [await connection.ask(method, params) for connection in self._connections.values()]
            return next((reply for reply in replies if "result" in reply), replies[0])
        connection, name = self._route(params["name"])
        reply = await connection.ask(method, params | {"name": name})
        if what == "tools" and "result" not in reply:
            return {"result": {"content": client.tool_result(reply)["content"], "isError": True}}
        return reply
