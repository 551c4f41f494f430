"""Has the agent use the shell toolset in a rollout's image box, for that rollout's class."""

import builtins
import itertools
from concurrent.futures import Future, wait
from typing import Any

from envfleet import calls
from envfleet.errors import from_wire
from envfleet.guest import contract, values
from envfleet.guest.pipe import AgentPipe

_CANCEL_CHECK_SECONDS = 0.1


class BoxToolClient:
    """Any thread may wait here, the event loop's too, so a thread of its own reads the agent's replies.

    `unanswered` are the server's calls by their ids. With `new_shells`, commands do not run in the lasting shell.
    """

    def __init__(self, pipe: AgentPipe, unanswered: dict[int, calls.Call]) -> None:
        self.new_shells = False
        self._pipe, self._unanswered = pipe, unanswered
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[contract.BoxToolReply]] = {}
        pipe.read_ahead(self._take)

    def use(self, tool: str, args: dict[str, Any], limits: contract.ShellLimits) -> str:
        """A tool's text, or what it raised. If the call that this is for is cancelled, raises `CallInterrupted`."""
        call = calls.under_way(calls.current.get(), *reversed(list(self._unanswered.values())))
        with call.in_shell():
            reply = self._ask(call, tool, args, limits)
            if "fault" in reply:
                raise from_wire(reply["fault"])
        if "raised" in reply:
            raise getattr(builtins, reply["raised"])(reply["text"])
        return reply["text"]

    def _ask(
        self, call: calls.Call, tool: str, args: dict[str, Any], limits: contract.ShellLimits
    ) -> contract.BoxToolReply:
        number = next(self._numbers)
        request = contract.BoxToolRequest(
            method="box_tool", id=number, tool=tool, args=args, limits=limits, new_shell=self.new_shells
        )
        line = values.encode(request) + "\n"
        if len(line) > contract.MAX_BOX_TOOL_REQUEST:
            raise ValueError(f"The arguments of {tool} are over {contract.MAX_BOX_TOOL_REQUEST >> 20} MiB as JSON.")
        # Not a `SimpleQueue`, whose `get` waits for ever if a signal comes just as its time is up.
        reply = self._waiting[number] = Future()
        self._send(line)
        try:
            while not reply.done() and not call.cancelled:
                wait([reply], _CANCEL_CHECK_SECONDS)
        finally:  # The environment's own alarm may have raised.
            if not reply.done():
                self._send(values.encode(contract.StopBoxTool(method="stop_box_tool", id=number)) + "\n")
        return reply.result()

    def _send(self, line: str) -> None:
        self._pipe.deliver(line)
        self._pipe.flush()

    def _take(self, message: contract.ToServer) -> bool:
        if "answers_box_tool" in message:
            self._waiting.pop(message["answers_box_tool"]).set_result(message)
            return True
        if "cancel" in message and (call := self._unanswered.get(message["cancel"])):
            call.cancelled = True
        return False
