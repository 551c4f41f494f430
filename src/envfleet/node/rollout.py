"""A rollout on its node: runs its requests in order and in time, and ends it cleanly."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from envfleet.errors import CallTimeout, FleetError, LimitExceeded, RolloutLost
from envfleet.guest.values import tool_error
from envfleet.node import workspace
from envfleet.node.gate import Gate
from envfleet.node.history import Record, Records
from envfleet.node.pool import Host, Pool
from envfleet.node.replies import Replies, Shelf
from envfleet.runtimes.rpc import Message, failure
from envfleet.system import tree
from envfleet.system.tasks import background
from envfleet.wire.protocol import EMPTY, Body, Reply, duration, field, pack, refuse
from envfleet.wire.serving import as_fleet_error

MAX_QUEUED = 4096
GRACE = 5.0
CLOSE_TIMEOUT = 10.0
_folders = itertools.count(1)
_ENDED = tool_error("The episode has ended, and takes no more calls.") | {"done": True}


class Node(Protocol):
    id: str
    records: Records
    shelf: Shelf

    def ended(self, rollout: "Rollout") -> None: ...
    def cleaned(self, rollout: "Rollout") -> None: ...


class Job:
    __slots__ = ("arrived", "method", "order", "params", "reply", "request", "started", "ticket", "timeout", "timer")

    def __init__(self, method: str, order: str, params: Body, timeout: float, reply: Reply) -> None:
        self.method, self.order, self.params, self.timeout = method, order, params, timeout
        self.reply: Reply | None = reply  # None once it has been answered.
        self.arrived = self.started = time.monotonic()
        self.request = b""
        self.ticket: Any = None
        self.timer: asyncio.TimerHandle | None = None


class Rollout:
    def __init__(self, node: Node, pool: Pool, rollout: str, recovered: bool, host: Host | None = None) -> None:
        self.id, self.pool, self._node = rollout, pool, node
        self.host = host = host or pool.take(self)
        host.tenants.add(self)
        inner = f"/{next(_folders)}" if pool.shared else ""
        self.workspace = workspace.Workspace(
            f"{host.folder}/workspace{inner}", host.server.workspace + inner, pool.owner
        )
        self.record = Record(rollout, host.server.tail, recovered)
        self.replies = Replies(node.shelf)
        self.gate: Gate[Job] = Gate()
        self.transfers = 0
        self.done = self.over = False
        self.after_cleaning: list[Reply] = []
        self._loop = asyncio.get_running_loop()
        self._set_up = False

    def opened(self, observation: Any) -> Body:
        spec = self.pool.spec
        settings = {"lease": spec.lease_timeout, "replay": spec.recovery == "replay"}
        return {"node": self._node.id, "observation": observation, **settings}

    def set_up(self, task: Any, reply: Reply) -> None:
        params = {"rollout": self.id, "workspace": self.workspace.inside, "task": {} if task is None else task}
        job = Job("setup", "exclusive", params, self.pool.spec.call_timeout, reply)
        self.gate.arrive(job)
        if self.pool.shared:
            try:
                workspace.make_folder(self.workspace.root, self.pool.owner)
            except OSError as error:
                self.end(RolloutLost(f"The workspace could not be made: {error.strerror}.", reason="server_died"))
                return
        if (starting := self.host.starting) is None:
            self._start(job)
        else:
            starting.add_done_callback(lambda _: self._start(job))

    def inherit(self, origin: "Rollout") -> None:
        """In place of `set_up`, for a copy."""
        self._set_up, self.done, self.record.calls = True, origin.done, list(origin.record.calls)

    def call(self, body: Body, request: bytes, reply: Reply) -> None:
        tool = field(body, "tool", str)
        order = self.pool.orders.get(tool, "plain")
        params = {"rollout": self.id, "tool": tool, "args": {} if body.get("args") is None else body["args"]}
        if self.pool.overlaps:
            params["order"] = order
        self._enqueue("call", order, params, body, reply).request = request

    def run_alone(self, method: str, params: Body, body: Body, reply: Reply) -> None:
        self._enqueue(method, "exclusive", params | {"rollout": self.id}, body, reply)

    def hold_for(self, work: Callable[[], Awaitable[Body]], reply: Reply) -> None:
        """Do the agent's own work on this rollout, while none of its requests runs."""
        self._enqueue("", "exclusive", {"work": work}, {}, reply)

    def end(self, error: FleetError | None) -> None:
        """With no error, the owner has closed it."""
        if self.over:
            return
        self.over = True
        self.record.error = error or self.record.error
        self._node.ended(self)
        running, jobs = list(self.gate.running), self.gate.running + self.gate.waiting
        self.gate.running, self.gate.waiting = [], []
        for job in jobs:
            if job.timer is not None:
                job.timer.cancel()
            if job.reply is not None:
                refuse(job.reply, error or RolloutLost(f"Rollout {self.id} was closed.", reason="closed"))
        self.replies.clear()
        server, stuck = self.host.server, any(job.reply is None for job in running)
        if self.host.removal is not None or server.on_death is None or not self._set_up:
            self._leave(stuck)
        elif self.pool.shared or (server.closes and not running):
            for job in running:
                if job.ticket is not None:
                    server.cancel(job.ticket, None)
            self._close(stuck)
        else:
            self._leave(False)

    def _close(self, stuck: bool) -> None:
        def closed(late: bool, _: Message | None = None) -> None:
            if self._set_up:
                self._set_up = False
                timer.cancel()
                self._leave(stuck or late)

        timer = self._loop.call_later(CLOSE_TIMEOUT, closed, True)
        self.host.server.request("close", {"rollout": self.id, "stuck": stuck}, partial(closed, False))

    def _leave(self, stuck: bool) -> None:
        work: asyncio.Future[Any] | None = self.pool.leave(self.host, self, stuck)
        if work is None and not tree.remove_if_empty(self.workspace.root):
            work = background(asyncio.to_thread(tree.remove, self.workspace.root))
        if work is None:
            self._cleaned()
        else:
            work.add_done_callback(self._cleaned)

    def _cleaned(self, _: object = None) -> None:
        self._node.cleaned(self)
        for reply in self.after_cleaning:
            reply(True, EMPTY)

    def _enqueue(self, method: str, order: str, params: Body, body: Body, reply: Reply) -> Job:
        if len(self.gate.waiting) + len(self.gate.running) >= MAX_QUEUED:
            raise LimitExceeded(f"A rollout has at most {MAX_QUEUED:,} requests at once.", reason="requests")
        timeout = self.pool.spec.call_timeout
        job = Job(
            method, order, params, timeout if body.get("timeout") is None else duration(body, "timeout", 0), reply
        )
        for ready in self.gate.arrive(job):
            self._start(ready)
        return job

    def _start(self, job: Job) -> None:
        if self.over:
            return
        job.started = time.monotonic()
        job.timer = self._loop.call_later(job.timeout, self._expire, job)
        if job.method == "call" and (self.done or type(job.params["args"]) is not dict):
            refusal = _ENDED if self.done else tool_error("A tool's arguments must be a JSON object.")
            self._loop.call_soon(self._finished, job, {"result": refusal})
        elif not job.method:
            background(self._work(job))
        else:
            self._set_up = True
            try:
                job.ticket = self.host.server.request(job.method, job.params, partial(self._finished, job))
            except (TypeError, RecursionError) as error:
                self._loop.call_soon(self._settle, job, FleetError(f"A value is not JSON: {error}.", reason="spec"))

    async def _work(self, job: Job) -> None:
        try:
            self._settle(job, await job.params["work"]())
        except Exception as error:
            self._settle(job, as_fleet_error(error))

    def _finished(self, job: Job, reply: Message) -> None:
        if self.over:
            return
        try:
            result: Body | FleetError = self._read(job, reply) if job.reply is not None else {}
        except FleetError as error:
            result = error
        except (KeyError, TypeError, AttributeError) as error:
            result = RolloutLost(f"The server's reply is malformed: {error!r}.", reason="server_died")
        self._settle(job, result)

    def _read(self, job: Job, reply: Message) -> Body:
        logs = reply.get("logs") or {}
        if own := logs.get(self.id):
            self.record.add_logs(own)
        if "result" not in reply:
            raise failure(reply) or RolloutLost("The server's reply has no result.", reason="server_died")
        result: Body = reply["result"]
        if job.method == "call":
            result = self._call_result(job, result)
        elif job.method == "setup":
            result = self.opened(result["observation"])
        elif job.method == "reward":
            self.record.rewards = result["scores"]
            self._node.records.rewards["ok"] += 1
        elif job.method == "group_reward":
            return result | {"logs": logs}
        return result | {"logs": own or []} if own or job.method == "reward" else result

    def _call_result(self, job: Job, given: Body) -> Body:
        content, is_error = given["content"], bool(given.get("is_error"))
        texts = [block["text"] + "" for block in content if block.get("type") == "text"]
        self.done = self.done or bool(given.get("done")) or (job.order == "terminal" and not is_error)
        queued, running = self._count(job, texts[0] if texts else "", is_error)
        result = {"content": content, "is_error": is_error, "done": self.done, "queued": queued, "running": running}
        if given.get("structured") is not None:
            result["structured"] = given["structured"]
        return result

    def _count(self, job: Job, text: str, is_error: bool, timed_out: bool = False) -> tuple[float, float]:
        queued, running, tool = job.started - job.arrived, time.monotonic() - job.started, job.params["tool"]
        self.record.add_call(job.request, job.params, text, is_error, queued, running)
        counts = self._node.records.tool(tool if tool in self.pool.orders else "other")
        counts.calls += 1
        counts.errors += is_error and not timed_out
        counts.timeouts += timed_out
        counts.queued.add(queued)
        counts.running.add(running)
        return queued, running

    def _settle(self, job: Job, result: Body | FleetError) -> None:
        if self.over:
            return
        if isinstance(result, RolloutLost) or (job.method == "setup" and isinstance(result, FleetError)):
            self.end(result)
            return
        if job.timer is not None:
            job.timer.cancel()
        self._answer(job, result)
        job.timer = job.ticket = None
        for ready in self.gate.finish(job):
            self._start(ready)

    def _answer(self, job: Job, result: Body | FleetError) -> None:
        reply, job.reply = job.reply, None
        if reply is None:
            return
        if not isinstance(result, FleetError):
            try:
                packed = pack(result)
            except FleetError as error:
                result = error
            else:
                reply(True, packed)
                return
        self.record.error = result.with_traceback(None)
        self._node.records.rewards["error"] += job.method == "reward"
        refuse(reply, result)

    def _expire(self, job: Job) -> None:
        what = f"The tool {job.params['tool'][:100]!r}" if job.method == "call" else f"The {job.method or 'fork'}"
        error = CallTimeout(
            f"{what} ran past {job.timeout:g}s.", hint="Raise `timeout`, or `call_timeout` in the spec."
        )
        if job.method == "call":
            self._count(job, error.message, True, timed_out=True)
        self._answer(job, error)
        if job.method == "setup" or job.ticket is None:
            self.end(RolloutLost(error.message, reason="timeout"))
            return
        # Children are told apart by age alone, so they are ended only where no other call can have started them.
        alone = not self.pool.shared and len(self.gate.running) == 1
        self.host.server.cancel(job.ticket, time.monotonic() - job.started if alone else None)
        stuck = RolloutLost(f"{error.message} It could not be stopped, so the rollout was ended.", reason="timeout")
        job.timer = self._loop.call_later(GRACE, self.end, stuck)
