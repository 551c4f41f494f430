"""One shell for all of a rollout's commands."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from envfleet import calls
from envfleet.marks import new_marks
from envfleet.shell import processes, shortages
from envfleet.shell.bash import Bash
from envfleet.shell.countdown import TICK, Countdown
from envfleet.shell.output import encode, ending, joined, timed_out
from envfleet.shell.output_pipe import OutputPipe

ENDED = "[the shell has ended: the next command gets a new one, in the workspace and without its variables]"
RESTARTED = "[the shell was restarted: this command began in the workspace, without earlier variables]"


class LastingShell:
    """A rollout's shell, which starts with its first command. Commands from several threads take turns."""

    def __init__(self) -> None:
        self.set_aside = False  # While it is, commands are to run in new shells.
        self.latest_call: calls.Call | None = None
        self._turn = threading.Lock()
        self._bash: Bash | None = None
        self._printed: OutputPipe | None = None
        self._marks = range(0)
        self._commands = self._kills_before = 0
        self._closed = False

    def run(self, command: str, folder: Path, timeout: float, limit: int) -> str:
        """What a command prints, up to `limit` bytes, and how it ended. Raises `TimeoutError` with the same.

        If the call that it runs for is cancelled, the command is stopped, and this raises `CallInterrupted`.
        """
        call = calls.under_way(calls.current.get(), self.latest_call)
        with call.in_shell(), self._turn_for(call):
            if self._bash is not None and not self._bash.was_killed:  # The kernel may have, since the last command.
                shortages.check(self._bash.exit_code, "", self._kills_before, folder)
            kills_before = self._kills_before = shortages.kills_for_memory()
            bash, printed, restarted = self._ready(folder, limit)
            bash.was_killed = False
            self._commands += 1
            # Earlier jobs count too: they may be what the command waits for, or what takes its CPU.
            code, countdown = None, Countdown(timeout, self._everything)

            def time_is_up() -> bool:
                call.check()
                return countdown.expired()

            try:
                code = bash.run(encode(command), self._marks[self._commands], time_is_up, printed)
            finally:
                text, all_killed = printed.take(limit), True
                if code is None or code < 0:
                    all_killed = bash.stop_command(printed)
                    printed.take(limit)  # Bash reports each kill, with a pid that a replay would not repeat.
            call.check()  # If it is cancelled, `_bash` stays set, so that the next result tells of a restart.
            if ended := bash.ended:
                self._bash = None
                bash.close()
        shortages.check(code, text, kills_before, folder)
        how = timed_out(timeout, all_killed) if code is None else ending(code)
        result = joined(RESTARTED if restarted else "", text, how, ENDED if ended else "")
        if code is None:
            raise TimeoutError(result)
        return result

    def set_aside_for_reward(self) -> None:
        """Have commands run in new shells from now on."""
        self.set_aside = True
        if (bash := self._bash) is not None:  # The agent kills it before it shows a reward's files.
            bash.was_killed = True

    def kill_if_busy(self) -> None:
        """Make a command that is running return. Safe from another thread."""
        if (bash := self._bash) is not None and bash.busy:
            bash.kill()

    def close(self) -> None:
        """Kill the shell and all that its commands started. Safe to repeat, and while a command runs."""
        self._closed = True
        if self._printed is None:
            return
        if (bash := self._bash) is not None:
            bash.kill()  # A command that is running then gives up its turn.
        with self._turn:
            processes.kill(self._everything)
            if self._bash is not None:
                self._bash.kill()
                self._bash.close()
            if self._printed is not None:
                self._printed.close()
            self._bash = self._printed = None

    def _ready(self, folder: Path, limit: int) -> tuple[Bash, OutputPipe, bool]:
        """A bash that waits for a command, its output, and whether it replaces one whose end no result told of."""
        if self._closed:
            raise RuntimeError("The rollout has ended, and so has its shell.")
        if self._printed is None:
            self._marks = new_marks()  # Only now, so that a rollout's twins each have their own.
            self._printed = OutputPipe(limit)
        if self._bash is not None and self._bash.busy:  # The last call was interrupted, even as it stopped its command.
            self._bash.stop_command(self._printed)
            self._printed.take(limit)
        restarted = self._bash is not None and self._bash.ended
        if self._bash is None or restarted:
            old, self._bash = self._bash, Bash(folder, self._printed.writer, self._marks)
            if old is not None:
                old.close()
        return self._bash, self._printed, restarted

    @contextlib.contextmanager
    def _turn_for(self, call: calls.Call) -> Iterator[None]:
        while not self._turn.acquire(timeout=TICK):
            call.check()
        try:
            call.check()
            yield
        finally:
            self._turn.release()

    def _everything(self) -> list[int]:
        own = [] if self._bash is None or self._bash.ended else [self._bash.pid]
        return processes.with_descendants([*own, *processes.marked(self._marks)])
