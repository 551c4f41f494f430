"""One shell for all of a rollout's commands."""

import threading
from functools import partial
from pathlib import Path

from envfleet.marks import new_marks
from envfleet.shell import processes, shortages
from envfleet.shell.bash import STOP_SECONDS, Bash
from envfleet.shell.countdown import Countdown
from envfleet.shell.output import encode, ending, joined, timed_out
from envfleet.shell.output_pipe import OutputPipe

ENDED = "[the shell has ended: the next command gets a new one, in the workspace and without its variables]"
RESTARTED = "[the shell was restarted: this command began in the workspace, without earlier variables]"


class LastingShell:
    """A rollout's shell, which starts with its first command. Commands from several threads take turns."""

    def __init__(self) -> None:
        self.set_aside = False  # While it is, commands are to run in new shells.
        self._turn = threading.RLock()
        self._bash: Bash | None = None
        self._printed: OutputPipe | None = None
        self._marks = range(0)
        self._commands = self._kills_before = 0
        self._closed = self._interrupted = False

    def run(self, command: str, folder: Path, timeout: float, limit: int) -> str:
        """What a command prints, up to `limit` bytes, and how it ended. Raises `TimeoutError` with the same."""
        with self._turn:
            self._interrupted = False
            if self._bash is not None:  # It may have been killed since the last command.
                shortages.check(self._bash.exit_code, "", self._kills_before, folder)
            kills_before = self._kills_before = shortages.kills_for_memory()
            bash, printed, restarted = self._ready(folder, limit)
            self._commands += 1
            code = None
            try:
                # Earlier jobs count too: they may be what the command waits for, or what takes its CPU.
                time_is_up = partial(self._time_is_up, Countdown(timeout, self._everything))
                code = bash.run(encode(command), self._marks[self._commands], time_is_up, printed)
            finally:
                text, all_killed = printed.take(limit), True
                if code is None or code < 0:
                    all_killed = bash.stop_command(printed)
                    printed.take(limit)  # Bash reports each kill, with a pid that a replay would not repeat.
            if ended := bash.ended:
                self._bash = None
                bash.close()
        shortages.check(code, text, kills_before, folder)
        how = timed_out(timeout, all_killed) if code is None else ending(code)
        result = joined(RESTARTED if restarted else "", text, how, ENDED if ended else "")
        if code is None:
            raise TimeoutError(result)
        return result

    def interrupt(self) -> None:
        """Make a command that is running stop, and raise `InterruptedError`. If it is another thread's, wait for it."""
        self._interrupted = True
        if self._turn.acquire(timeout=STOP_SECONDS):
            self._turn.release()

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

    def _time_is_up(self, countdown: Countdown) -> bool:
        if self._interrupted:
            raise InterruptedError("The call that ran this command has timed out.")
        return countdown.expired()

    def _everything(self) -> list[int]:
        own = [] if self._bash is None or self._bash.ended else [self._bash.pid]
        return processes.with_descendants([*own, *processes.marked(self._marks)])
