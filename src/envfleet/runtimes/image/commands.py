"""A process that was started in an image box, and how one is followed to its end."""

import asyncio
import signal

from envfleet.runtimes.image import processes as box_processes
from envfleet.runtimes.image.container import Container
from envfleet.runtimes.image.crun import Ending, Running
from envfleet.shell import processes
from envfleet.shell.countdown import TICK, Countdown
from envfleet.system.tasks import background
from envfleet.system.threads import outlast

TIMED_OUT_CODE = 128 + signal.SIGKILL
_KILL_PAUSE = 0.02


class BoxProcess:
    """A command in a container. All that it starts inherits its `mark`. `exited` is done when it has ended."""

    def __init__(self, container: Container, running: Running, mark: int) -> None:
        self.mark, self.exited = mark, running.ended
        self._container, self._running = container, running

    def pid(self) -> int | None:
        """The node's pid of the command, or None if crun has yet to start it or it has ended."""
        children = [] if self.exited.done() else processes.children(self._running.pid)
        return next((pid for pid in children if processes.read(f"/proc/{pid}/comm") not in (b"crun\n", b"")), None)

    def pids(self) -> list[int]:
        """The node's pids of the command and of all that it has started."""
        below = [] if self.exited.done() else processes.children(self._running.pid)
        return sorted(
            {*processes.with_descendants(below), *box_processes.with_marks(self._container.pids(), [self.mark])}
        )

    async def ending(self) -> Ending:
        """Wait for its end. Raises `RolloutLost` if that came because crun failed or the box ended."""
        ending = await self._running.ending()
        if ending.code:
            self._container.check_alive()
        return ending

    async def follow(self, timeout: float | None) -> Ending | None:
        """As `ending`, but None once it has run for `timeout`. Then, or if this is cancelled, it is killed."""
        try:
            countdown = None if timeout is None else Countdown(timeout, self.pids)
            while not self.exited.done():
                if countdown is not None and countdown.expired():
                    return None
                await asyncio.wait([self.exited], timeout=None if countdown is None else TICK)
        finally:
            if not self.exited.done():
                await outlast(background(self.kill()))
        return await self.ending()

    async def kill(self) -> None:
        """Kill the command and all that it has started."""
        while True:  # crun may only now be starting it.
            await asyncio.to_thread(processes.kill, self.pids)
            self._running.signal(signal.SIGCONT)  # It may have been paused with its box.
            await asyncio.wait([self.exited], timeout=_KILL_PAUSE)
            if self.exited.done():
                return
