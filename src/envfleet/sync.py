"""The client without `await`. One object may be used from many threads."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Sequence
from typing import Any, Self, TypeVar

from envfleet import client, entry
from envfleet.errors import SpecError
from envfleet.system import exiting

__all__ = ["connect", "launch"]
_T = TypeVar("_T")
_Path = str | os.PathLike[str]


def launch(file: _Path, **options: Any) -> "Fleet":
    """Start a fleet. It is taken down by `close`, at the end of a `with` block, or when the program ends."""
    return Fleet(entry.launch(os.fspath(file), **options))


def connect(target: str, **options: Any) -> "Fleet":
    """Join a running fleet, by name or by address."""
    return Fleet(entry.connect(target, **options))


class _Runner:
    """An event loop in a thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self.stopped = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="envfleet", daemon=True)
        self._thread.start()

    @property
    def usable(self) -> bool:
        return not self.stopped and self._pid == os.getpid()

    def run(self, work: Awaitable[_T]) -> _T:
        finished = threading.Event()

        async def wrapped() -> _T:
            try:
                return await work
            finally:
                finished.set()

        with self._lock:
            if not self.usable:
                getattr(work, "close", lambda: None)()
                raise SpecError("The fleet was closed, or opened in another process.", hint="Connect again.")
            future = asyncio.run_coroutine_threadsafe(wrapped(), self._loop)
        try:
            return future.result()
        except BaseException:
            # After Ctrl-C the work gets to clean up, which for a launch means removing machines.
            if future.cancel():
                finished.wait(600)
            raise

    def stop(self) -> None:
        async def settle() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            if others:  # Other threads' requests have just been failed, and need a turn to hear of it.
                for task in (await asyncio.wait(others, timeout=1))[1]:
                    task.cancel()
                await asyncio.wait(others, timeout=1)

        with self._lock:
            self.stopped = True
        asyncio.run_coroutine_threadsafe(settle(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Fleet:
    def __init__(self, opening: contextlib.AbstractAsyncContextManager[client.Fleet]) -> None:
        self._opening, self._runner = opening, _Runner()
        self._closing = threading.Lock()
        try:
            self._fleet = self._runner.run(opening.__aenter__())
        except BaseException:
            self._runner.stop()
            raise
        self.url = self._fleet.url
        exiting.at_exit(lambda: self._runner.usable, self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tools(self) -> list[client.Tool]:
        return self._runner.run(self._fleet.tools())

    def system_prompt(self) -> str:
        return self._runner.run(self._fleet.system_prompt())

    def status(self) -> dict[str, Any]:
        return self._runner.run(self._fleet.status())

    def rollout(self, task: Any = None, *, wait: float = 600) -> "Rollout":
        return Rollout(self._runner, self._runner.run(self._fleet.rollout(task, wait=wait)))

    def group_reward(
        self,
        rollouts: Sequence["Rollout"],
        completions: Sequence[Any],
        ground_truths: Sequence[Any],
        extra: dict[str, Any] | None = None,
    ) -> list[dict[str, float]]:
        inner = [rollout._rollout for rollout in rollouts]
        return self._runner.run(self._fleet.group_reward(inner, completions, ground_truths, extra))

    def close(self) -> None:
        with self._closing:
            if self._runner.usable:
                try:
                    self._runner.run(self._opening.__aexit__(None, None, None))
                finally:
                    self._runner.stop()


class Rollout:
    def __init__(self, runner: _Runner, rollout: client.Rollout) -> None:
        self._runner, self._rollout = runner, rollout
        self.id, self.observation, self.logs = rollout.id, rollout.observation, rollout.logs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def node(self) -> str:
        return self._rollout.node

    @property
    def recoveries(self) -> int:
        return self._rollout.recoveries

    @property
    def mcp_url(self) -> str:
        return self._rollout.mcp_url

    def call(self, tool: str, args: Any = None, *, timeout: float | None = None) -> client.Result:
        return self._runner.run(self._rollout.call(tool, args, timeout=timeout))

    def reward(
        self,
        completion: Any = None,
        ground_truth: Any = None,
        extra: dict[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> dict[str, float]:
        return self._runner.run(self._rollout.reward(completion, ground_truth, extra, timeout=timeout))

    def write(self, path: _Path, data: bytes | str) -> None:
        self._runner.run(self._rollout.write(path, data))

    def upload(self, local_path: _Path, path: _Path | None = None) -> None:
        self._runner.run(self._rollout.upload(local_path, path))

    def read(self, path: _Path) -> bytes:
        return self._runner.run(self._rollout.read(path))

    def download(self, path: _Path, local_path: _Path) -> None:
        self._runner.run(self._rollout.download(path, local_path))

    def fork(self) -> "Rollout":
        return Rollout(self._runner, self._runner.run(self._rollout.fork()))

    def close(self) -> None:
        if self._runner.usable:
            self._runner.run(self._rollout.close())
