"""A server for a Python environment: runs the agent's requests on a `Kind`.

With one rollout, blocking methods run on the main thread and outside any event loop, as they would in a script.
"""

import asyncio
import importlib
import itertools
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from envfleet.environment import logged
from envfleet.errors import FleetError, RewardError, RolloutLost, to_wire
from envfleet.guest import twin, values
from envfleet.guest.interface import Episode, Kind
from envfleet.guest.lanes import Lanes
from envfleet.guest.pipe import Line
from envfleet.guest.sandbox import Sandbox

_Message = dict[str, Any]
_MAX_TRACEBACK = 20_000
_server: "_Server"


class _Interrupted(BaseException):
    """The call has timed out."""


def main(program: dict[str, Any], folder: str, sandbox: Sandbox | None, side: int | None) -> None:
    global _server
    _server = _Server(program["shared"], folder, sandbox, side)
    sys.path.insert(0, folder)
    sys.argv[:] = ["envfleet"]
    try:
        kind = importlib.import_module(program["guest"]).load(Path(folder))
    except FleetError as error:
        sys.exit(str(error))
    _server.run(kind)


async def ask_agent(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """From any thread's loop, since a blocking reward may run one of its own."""
    line, number = _server.line, next(_server.numbers)
    answer = _server.asked[number] = asyncio.get_running_loop().create_future()
    line.deliver(values.encode({"id": number, "method": method, "params": params}) + "\n")
    line.flush()
    if threading.current_thread() is threading.main_thread() and answer.get_loop() is not line.loop:
        with _Deputy(line):
            reply = await answer
    else:
        reply = await answer
    if "error" in reply:
        raise RuntimeError(reply["error"].get("message"))
    result: dict[str, Any] = reply["result"]
    return result


class _Deputy:
    """A thread that handles input while the main one is in a blocking method."""

    def __init__(self, line: Line) -> None:
        self._loop = line.loop
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._needed = not self._loop.is_running()

    def __enter__(self) -> None:
        if self._needed:
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        if self._needed:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()


class _Server:
    def __init__(self, shared: bool, folder: str, sandbox: Sandbox | None, side: int | None) -> None:
        self.line = Line(self._receive)
        self.numbers = itertools.count()
        self.asked: dict[int, asyncio.Future[_Message]] = {}
        self._lanes = Lanes() if shared else None
        self._folder, self._sandbox, self._side = folder, sandbox, side
        self._episodes: dict[str, Episode] = {}
        self._inline: deque[_Message] = deque()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._threads: list[threading.Thread] = []
        self._interruptible = False

    def run(self, kind: Kind) -> None:
        self._kind = kind
        signal.signal(signal.SIGUSR2, self._interrupt)
        while True:
            self.line.wait()
            while self._inline:
                self._run_inline(self._inline.popleft())

    def _receive(self, message: _Message) -> None:
        method, params = message.get("method"), message.get("params", {})
        if method is None:
            answer = self.asked.pop(message["id"])
            answer.get_loop().call_soon_threadsafe(lambda: None if answer.done() else answer.set_result(message))
        elif method == "cancel":
            if task := self._tasks.get(params["id"]):
                task.cancel()
        elif method != "fork" and (params.get("stuck") or not self._kind.blocks(method, params.get("tool", ""))):
            self._begin(message, self._work(message))
        elif self._lanes is not None:
            self.line.expect()
            self._lanes.run(params["rollout"], partial(self._run_in_thread, message))
        elif params.get("order") == "concurrent":
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._threads.append(threading.Thread(target=self._run_in_thread, args=(message,), daemon=True))
            self._threads[-1].start()
        else:
            self._inline.append(message)
            if threading.current_thread() is threading.main_thread():
                self.line.pause()
        if method == "close" and self._lanes is not None:
            self._lanes.leave(params["rollout"], params["stuck"])

    def _run_inline(self, message: _Message) -> None:
        self.line.flush()
        if message["method"] == "fork":
            self._begin(message, self._fork(message["params"]))
        elif message["params"].get("order") == "plain":  # Sent only where concurrent calls may arrive meanwhile.
            with _Deputy(self.line):
                value = self._work(message, interruptible=True)
            self._begin(message, value)
        else:
            self._begin(message, self._work(message, interruptible=True))

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            self._interruptible = False
            raise _Interrupted

    def _work(self, message: _Message, interruptible: bool = False) -> Any:
        """The method's value, which may be awaitable, or the exception that it raised."""
        try:
            if not interruptible:
                return self._dispatch(message["method"], message["params"])
            try:
                self._interruptible = True
                return self._dispatch(message["method"], message["params"])
            finally:
                self._interruptible = False
        except BaseException as error:
            return _Raised(error)

    def _dispatch(self, method: str, params: _Message) -> Any:
        if method == "call":
            return self._episodes[params["rollout"]].call(params["tool"], params["args"])
        if method == "hello":
            return {"closes": self._kind.closes, "copies": self._kind.copies}
        if method == "describe":
            return self._kind.describe()
        rollout = params["rollout"]
        if method == "setup":
            episode = self._episodes[rollout] = self._kind.episode(rollout, Path(params["workspace"]))
            return episode.setup(params["task"])
        if method == "close":
            ended = self._episodes.pop(rollout, None)
            return ended.close() if ended and not params["stuck"] else None
        episode = self._episodes[rollout]
        if method == "reward":
            return episode.reward(params["completion"], params["ground_truth"], params["extra"])
        if method == "group_reward":
            return episode.group_reward(*(params[key] for key in ("rollouts", "completions", "ground_truths", "extra")))
        return episode.ask(params["verb"], params["body"])

    def _begin(self, message: _Message, value: Any) -> None:
        if value is _SILENT:
            return
        if values.is_awaitable(value):
            self._tasks[message["id"]] = self.line.loop.create_task(self._finish(message, value))
        else:
            self.line.send(_reply(message, value))

    async def _finish(self, message: _Message, value: Any) -> None:
        self.line.send(_reply(message, await _settled(value)))
        del self._tasks[message["id"]]

    def _run_in_thread(self, message: _Message) -> None:
        value = self._work(message)
        self.line.deliver(_reply(message, asyncio.run(_settled(value)) if values.is_awaitable(value) else value))

    def _fork(self, params: _Message) -> Any:
        assert self._side is not None
        for thread in self._threads:
            thread.join(1)
        episode, old, new = self._episodes[params["rollout"]], params["workspace"], params["twin_workspace"]
        modules = [vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
        roots: list[object] = [scope for scope in modules if str(scope.get("__file__")).startswith(self._folder)]
        episode.move(params["twin"], Path(new))
        try:
            given = twin.copy(self._side, self._sandbox, self.line.quiesce(), old, new, [episode, *roots])
        except (twin.NotCopyable, OSError) as error:
            given, why = [], str(error)
        else:
            why = ""
        if not given:
            episode.move(params["rollout"], Path(old))
            return {"why": why}
        self.line.rewire(*given[:3])
        os.dup2(given[3], self._side, inheritable=False)
        os.close(given[3])
        self._episodes = {params["twin"]: episode}
        return _SILENT


_SILENT = object()


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


async def _settled(value: Any) -> Any:
    try:
        return await value
    except BaseException as error:
        return _Raised(error)


def _group_scores(value: Any, params: _Message) -> list[dict[str, float]]:
    if len(rows := list(value)) != len(params["rollouts"]):
        raise RewardError(f"The group reward gave {len(rows)} results for {len(params['rollouts'])} rollouts.")
    return [values.scores(row) for row in rows]


_RESULTS: dict[str, Callable[[Any, _Message], _Message]] = {
    "setup": lambda value, _: {"observation": value},
    "reward": lambda value, _: {"scores": values.scores(value)},
    "group_reward": lambda value, params: {"scores": _group_scores(value, params)},
    "ask": lambda value, _: {"answer": value},
    "close": lambda *_: {},
}


def _reply(message: _Message, value: Any) -> str:
    method, params = message["method"], message["params"]
    reply: _Message = {"id": message["id"]}
    if logged:
        named = params.get("rollouts") or [params.get("rollout")]
        reply["logs"] = {rollout: logged.pop(rollout) for rollout in named if rollout in logged}
    try:
        if isinstance(value, _Raised):
            raise value.error
        return (
            values.encode(reply | {"result": _RESULTS[method](value, params) if method in _RESULTS else value}) + "\n"
        )
    except BaseException as error:
        return values.encode(reply | _failure(method, error)) + "\n"


def _failure(method: str, error: BaseException) -> _Message:
    trace = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    if method == "call" and not isinstance(error, RolloutLost):
        print(trace, end="", file=sys.stderr)
        text = f"{type(error).__name__}: {error}" if isinstance(error, KeyError | SystemExit) else str(error)
        return {"result": values.tool_error(text or type(error).__name__)}
    if not isinstance(error, FleetError):
        if "reward" in method:
            error = RewardError(f"The reward raised {error!r:.500}.", traceback=trace)
        else:
            print(trace, end="", file=sys.stderr)
            error = RolloutLost(f"The environment's {method} raised {error!r:.500}.\n{trace}", reason="setup")
    return {"error": to_wire(error)}
