"""A bash in an image box that runs one command after another: `shell.bash.Bash`, for the agent's event loop."""

import asyncio
import contextlib
import os
import signal
from typing import Any

from envfleet.errors import RolloutLost
from envfleet.marks import new_marks
from envfleet.runtimes.image import processes as box_processes
from envfleet.runtimes.image import shell_watch
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.commands import BoxProcess
from envfleet.runtimes.image.shell_pipes import InboundPipe, OutboundPipe
from envfleet.shell import bash, processes
from envfleet.shell.countdown import TICK
from envfleet.system.tasks import background


class BoxBash:
    """One process that runs `shell.bash`'s loop. Whoever makes one must `close` it."""

    _process: BoxProcess

    def __init__(self, box: ImageBox, program: list[str]) -> None:
        self._box, self.program = box, program
        self.is_prepared = False  # Whether it has been taken to the workspace, and given its profile.
        self._marks = new_marks()
        self._mark = self._marks[0]
        self._report: asyncio.Future[int] | None = None  # Of the last command.
        self._last_reported = b""
        self.first_listing: bytes | None = None  # From before it was prepared, in a rollout that is saved.
        self._listing: tuple[bash.Listing, asyncio.Future[None]] | None = None  # While one is awaited.
        self._found_pid: int | None = None
        with contextlib.ExitStack() as pipes:
            self._commands = pipes.enter_context(contextlib.closing(OutboundPipe()))
            self._reports = pipes.enter_context(contextlib.closing(InboundPipe(self._take_reports)))
            self._pipes = pipes.pop_all()

    async def start(self, printing_to: int) -> None:
        """Start it in `/`. It takes commands at once."""
        streams = self._commands.reader, self._reports.writer, printing_to
        argv = [*self.program, *bash.ARGUMENTS]
        self._process = await self._box.spawn(argv, *streams, cwd="/", env=bash.VARIABLES, mark=self._mark)

    @property
    def ended(self) -> bool:
        """Whether the process has exited or been killed."""
        return self._process.exited.done()

    async def check_ending(self) -> None:
        """For one that has ended: raise `RolloutLost` if that is because crun or the box failed."""
        await self._process.ending()

    async def run(self, command: bytes, timeout: float) -> int | None:
        """Give the command's exit code, or the shell's own if that ends, or None at the timeout."""
        self._mark += 1
        report = self._send(command)
        # Earlier jobs count too: they may be what the command waits for, or what takes its CPU.
        if not await shell_watch.ends_in_time([report, self._process.exited], timeout, self._box.pids):
            return None
        self._reports.read()
        return report.result() if report.done() else (await self._process.ending()).code

    async def listing(self) -> bytes | None:
        """What it holds, between commands. None if it ends, takes too long or holds too much."""
        listing, complete = self._listing = bash.Listing(), asyncio.get_running_loop().create_future()
        try:
            self._commands.send(listing.request)
            self._reports.resume()
            await shell_watch.ends_in_time([complete, self._process.exited], bash.LISTING_SECONDS, self._box.pids)
        finally:
            self._listing = None
        return listing.text

    async def stop_command(self) -> bool:
        """Kill the last command's processes, and the shell if it goes on. Says whether all of them were killed."""
        dropping = background(self._drop_command())
        in_time = False
        # A shell that is starved for long is replaced, as one that is stuck is.
        with contextlib.suppress(RolloutLost):
            in_time = await shell_watch.ends_in_time([dropping], bash.STOP_SECONDS, self.own_pid)
        if not in_time:
            dropping.cancel()
            self._signal(signal.SIGSTOP)
            await shell_watch.kill(self._started_by_command)
            await self.kill()
        return await shell_watch.kill(self._started_by_command)

    def close(self) -> None:
        """Let go of it. If it still runs, it then kills itself and its jobs."""
        self._pipes.close()

    @property
    def _busy(self) -> bool:
        return self._report is not None and not self._report.done() and not self.ended

    def _send(self, command: bytes) -> asyncio.Future[int]:
        self._report, self._last_reported = asyncio.get_running_loop().create_future(), b""
        self._commands.send(bash.request(command, self._mark))
        self._reports.resume()
        return self._report

    def _take_reports(self, data: bytes) -> None:
        if self._listing is not None and not self._listing[1].done():
            listing, complete = self._listing
            listing.add(data)
            if listing.is_complete:
                complete.set_result(None)
            elif not listing.is_too_long:
                self._reports.resume()
        elif self._report is not None and not self._report.done():
            reports = self._last_reported + data
            self._last_reported = reports[-bash.LONGEST_REPORT :]
            if (code := bash.code_in(reports, self._mark)) is not None:
                self._report.set_result(code)

    async def _drop_command(self) -> None:
        while self._busy:
            # Until the command has begun, the shell may ignore the signal.
            has_begun = bool(await asyncio.to_thread(self._started_by_command))
            self._signal(signal.SIGURG)
            # The shell must take the signal before anything is killed, or it would go on to the command's next step.
            while any(processes.is_pending(pid, signal.SIGURG) for pid in self.own_pid()):
                await asyncio.sleep(shell_watch.KILL_PAUSE)
            if has_begun:
                await shell_watch.kill(self._started_by_command)
            await self._wait_for_report(TICK)
        if not self.ended:
            await shell_watch.kill(self._started_by_command)
            self._signal(signal.SIGCHLD)  # Bash drops one that comes while a signal ends `wait`.
            self._send(bash.REPORT_KILLS)
            await self._wait_for_report(None)

    async def _wait_for_report(self, timeout: float | None) -> None:
        assert self._report is not None
        ends: list[asyncio.Future[Any]] = [self._report, self._process.exited]
        await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def kill(self) -> None:
        """Kill the shell. Its jobs go on, unless it cannot be told from them."""
        if self.own_pid():
            self._signal(signal.SIGKILL)
            await asyncio.wait([self._process.exited])
        elif not self.ended:
            await self._process.kill()

    def own_pid(self) -> list[int]:
        """The node's pid of the shell, or none if it does not run."""
        self._found_pid = self._found_pid or self._process.pid()
        return [] if self._found_pid is None or self.ended else [self._found_pid]

    def _signal(self, number: int) -> None:
        for pid in self.own_pid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _started_by_command(self) -> list[int]:
        """The last command's processes. Jobs of earlier commands, and what those start, have earlier marks."""
        own = self.own_pid()
        children = [child for pid in own for child in processes.children(pid)]
        unmarked = [pid for pid in children if box_processes.mark_of(pid) not in self._marks]
        marked = [pid for pid in self._box.pids() if pid not in own and box_processes.mark_of(pid) == self._mark]
        return processes.with_descendants([*unmarked, *marked])
