"""One shell for all of a rollout's commands."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from envfleet import calls
from envfleet.errors import RolloutLost, Unsaveable
from envfleet.marks import new_marks
from envfleet.shell import processes, shortages
from envfleet.shell.bash import LISTING_SECONDS, Bash
from envfleet.shell.countdown import TICK, Countdown
from envfleet.shell.output import Output, encode, ending, joined, timed_out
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
        self._restarted = False  # Whether a snapshot's shell had ended, and no result has told of it.
        self._changed_variables: Callable[[], Iterable[str]] | None = None  # Only with `keep_state`.
        self._first_listing: bytes | None = None
        self._first_changed: set[str] = set()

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

    def keep_state(self, changed_variables: Callable[[], Iterable[str]]) -> None:
        """Make it ready for `save`. The function names what the rollout has changed in `os.environ`."""
        self._changed_variables = changed_variables

    def save(self, folder: Path, paths: list[str]) -> bytes:
        """Its state, between commands. `paths` are folders that may lie elsewhere for `resume`."""
        from envfleet.shell import state  # Here, so that only a fleet that takes snapshots loads it.

        assert self._changed_variables is not None
        if not self._turn.acquire(blocking=False):
            raise Unsaveable("a command still runs in its shell")
        try:
            changes, restarted = None, self._restarted
            if (bash := self._bash) is not None and bash.busy:
                raise Unsaveable("its shell has yet to stop a command that was interrupted")
            if bash is not None and bash.ended:
                restarted = True
                if not bash.was_killed:
                    shortages.check(bash.exit_code, "", self._kills_before, folder)
            elif bash is not None:
                # A new bash would inherit these as they are now, which need not be as this one did.
                inherited = {*self._first_changed, *self._changed_variables()}
                changes = state.changes(self._first_listing, bash.listing(), inherited)
            unshown = Output(0) if self._printed is None else self._printed.unshown()
        except RolloutLost:
            raise Unsaveable("its shell was killed while the node was out of memory") from None
        finally:
            self._turn.release()
        return bytes(state.SavedShell(changes, restarted, unshown, paths))

    def resume(self, part: bytes, folder: Path, paths: list[str]) -> None:
        """Take up what `save` gave, in a new bash. The jobs of an earlier one go on."""
        from envfleet.shell import state

        saved = state.read_saved(part, paths)
        with self._turn:
            if (old := self._bash) is not None:
                self._bash = None
                old.kill()
                old.close()
            if saved.changes is not None:
                self._kills_before = shortages.kills_for_memory()
                bash, printed, _ = self._ready(folder, 0)
                self._commands += 1
                countdown = Countdown(LISTING_SECONDS, lambda: [bash.pid])
                bash.run(state.script(saved.changes), self._marks[self._commands], countdown.expired, printed)
                state.check_restored(saved.changes, self._first_listing, bash.listing())
            if saved.unshown.limit:
                self._output_pipe(0).start_with(saved.unshown)
            self._restarted = saved.restarted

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
        printed = self._output_pipe(limit)
        if self._bash is not None and self._bash.busy:  # The last call was interrupted, even as it stopped its command.
            self._bash.stop_command(printed)
            printed.take(limit)
        restarted = self._restarted or (self._bash is not None and self._bash.ended)
        if self._bash is None or restarted:
            old, self._bash, self._restarted = self._bash, Bash(folder, printed.writer, self._marks), False
            if old is not None:
                old.close()
            if self._changed_variables is not None:
                self._first_listing, self._first_changed = self._bash.listing(), set(self._changed_variables())
        return self._bash, printed, restarted

    def _output_pipe(self, limit: int) -> OutputPipe:
        if self._printed is None:
            self._marks = new_marks()  # Only now, so that a rollout's twins each have their own.
            self._printed = OutputPipe(limit)
        return self._printed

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
