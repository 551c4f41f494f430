"""A bash process that runs one command after another, and can drop one.

It needs only its three standard streams and one signal. Commands come on its input, each after its mark. It writes
each one's mark and exit code to its output, and what they print to its error stream.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from envfleet.shell import processes, programs
from envfleet.shell.countdown import TICK, Countdown
from envfleet.shell.output_pipe import OutputPipe

# For how long a shell may go on with a command that it was told to drop, before it is killed.
STOP_SECONDS = 2
# `jobs` has the shell report kills now, and not in a later result. The `!` leaves a failure in `$?`.
REPORT_KILLS = b"! builtin jobs"
LONGEST_REPORT = len(f"{2**64} 255\n")
LISTING_SECONDS = 10
MAX_LISTING = 4 * 2**20
_CHUNK = 2**16

# Bash has no way to drop a command and live on. So this trap runs in place of each of the command's remaining steps,
# and leaves a function or the loops around it, until the top of `_LOOP` is reached. At the head of a `for`, bash would
# count one loop too many and leave `_LOOP` too, so the trap waits for the step after that.
_SKIP = """
if [[ $BASH_COMMAND == __envfleet_code=* ]]; then builtin trap - DEBUG; builtin shopt -u extdebug;
elif [[ ${FUNCNAME-} ]]; then builtin return 2;
elif [[ $BASH_COMMAND != "for "* ]]; then ! builtin continue 9999; fi
"""
_DROP = """
__envfleet_running=; builtin set +ex; builtin shopt -s extdebug; builtin trap "$__envfleet_skip" DEBUG
"""
# The signal is SIGURG, which does nothing to a shell that has not yet set its traps.
_ON_SIGNAL = f"if [[ ${{__envfleet_running-}} ]]; then {_DROP}; fi"
# Under `set -e` a failure ends the command, where it would end the shell. A subshell is left to exit.
_ON_ERROR = f"""
{{ __envfleet_last=$?; if [[ $- == *e* && $BASH_SUBSHELL == 0 ]]; then __envfleet_failure=$__envfleet_last; {_DROP}; fi;
}} 2>/dev/null
"""
# The sections of a listing, which `shell.state` reads. They are part of the loop, since `eval` would have bash report
# ended jobs where no result shows that. Each step is redirected by itself, to leave out what a DEBUG trap prints.
_SECTIONS = (
    'builtin printf %s "$__envfleet_code"',
    '[[ . -ef ${DIRSTACK[0]} ]] && builtin printf "%q\\n" "${DIRSTACK[@]}"',
    'builtin compgen -G "/dev/fd/*"',
    'builtin printf "%q " set -- "$@"',
    "builtin declare -p",
    "builtin declare -f",
    "builtin declare -F",
    "builtin alias -p",
    "builtin trap -p",
    "builtin set +o >&56; builtin shopt -p",
    "builtin umask -p",
    "builtin ulimit -Sa",
    "builtin ulimit -Ha",
)
_LIST = "".join(f'builtin printf "\\0" >&56; {section} >&56; ' for section in _SECTIONS)
# A request with no mark is for a listing, and has the word that ends it.
# The `for` is there for a stray `break`. Bash undoes the redirections of `eval`, so `exec >file` cannot cut us off.
# `__envfleet_recall` sets `$?` to the last command's code, and its `&&` keeps that from counting as a failure.
_LOOP = f"""
builtin unset __envfleet_loop;
__envfleet_skip='{_SKIP}';
__envfleet_recall() {{ builtin return "$__envfleet_code"; }};
trap '{_ON_SIGNAL}' URG;
trap '{_ON_ERROR}' ERR;
exec 56>&1 57>&2 >/dev/null 2>&1;
while
    __envfleet_code=${{__envfleet_failure:-$?}} __envfleet_failure= __envfleet_running=;
    builtin set +eux -E;
    [[ -z $__envfleet_mark ]] || builtin echo "$__envfleet_mark $__envfleet_code" >&56;
    IFS= builtin read -r __envfleet_mark && IFS= builtin read -r -d '' __envfleet_command;
do
    if [[ -z $__envfleet_mark ]]; then
        {{ {_LIST} builtin printf "\\0%s" "$__envfleet_command" >&56; }} || builtin :;
        __envfleet_failure=$__envfleet_code; builtin continue;
    fi;
    builtin ulimit -Sx "$__envfleet_mark";
    __envfleet_running=1;
    for _ in 1; do
        __envfleet_recall && builtin :;
        builtin eval -- "$__envfleet_command" </dev/null >&57 2>&1 56>&- 57>&-;
    done;
done;
builtin kill -9 0
"""
# As an argument, the loop would fill the model's `ps`, and `pkill -f` would find many a word in it.
ARGUMENTS = ["-c", 'eval "$__envfleet_loop"', "bash"]
VARIABLES = {"__envfleet_loop": " ".join(_LOOP.split())}  # On one line, so that errors count from a command's first.


def request(command: bytes, mark: int) -> bytes:
    """A command as the shell is sent it."""
    return b"%d\n%b\0" % (mark, command.replace(b"\0", b""))


def code_in(reports: bytes, mark: int) -> int | None:
    """The exit code of the command with this mark, if the shell's output has it. A command can write there too."""
    _, has_mark, rest = reports.rpartition(b"%d " % mark)
    found = re.match(rb"\d{1,3}\n", rest)
    return int(found[0]) if has_mark and found else None


class Listing:
    """A request for all that a shell holds, and its answer as that arrives. It leaves the shell as it was."""

    def __init__(self) -> None:
        word = os.urandom(8).hex().encode()
        self.request, self._end = b"\n%b\0" % word, b"\0" + word
        self.is_complete = False
        self._data = bytearray()
        self.is_too_long = False

    @property
    def text(self) -> bytes | None:
        """The answer, unless it is incomplete or over `MAX_LISTING`."""
        return bytes(self._data) if self.is_complete and not self.is_too_long else None

    def add(self, data: bytes) -> None:
        """Take more of the shell's output."""
        searched = max(len(self._data) - len(self._end), 0)
        self._data += data
        if (end := self._data.find(self._end, searched)) >= 0:
            self.is_complete = True
            del self._data[end:]
        if len(self._data) > MAX_LISTING:
            self.is_too_long = True
            del self._data[: -len(self._end)]


class Bash:
    """One process that runs `_LOOP`. It is `busy` from when it is sent a command until it has reported on it."""

    def __init__(self, folder: Path, printing_to: int, marks: range) -> None:
        self._process = programs.start(
            ["bash", *ARGUMENTS],
            programs.variables(folder) | VARIABLES,
            cwd=folder,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printing_to,
            process_group=0,
        )
        assert self._process.stdin and self._process.stdout
        self._commands, self._codes = self._process.stdin, self._process.stdout
        os.set_blocking(self._commands.fileno(), False)
        self.pid, self.busy = self._process.pid, False
        self.was_killed = False  # By us: it did not drop a command, or a reward's files were about to arrive.
        self._marks, self._mark = marks, marks[0]

    @property
    def ended(self) -> bool:
        """Whether the process has exited or been killed."""
        return self._process.poll() is not None

    @property
    def exit_code(self) -> int | None:
        """How the process ended, if it has."""
        return self._process.poll()

    def run(self, command: bytes, mark: int, time_is_up: Callable[[], bool], printed: OutputPipe) -> int | None:
        """Give the command's exit code, or the shell's own if that ends, or None at the timeout."""
        self._mark, self.busy = mark, True
        return self._exchange(request(command, mark), time_is_up, printed)

    def listing(self) -> bytes | None:
        """What it holds, between commands. None if it ends, takes too long or holds too much."""
        listing, countdown = Listing(), Countdown(LISTING_SECONDS, lambda: [self.pid])
        self._send(memoryview(listing.request))
        poll = select.poll()
        poll.register(self._codes, select.POLLIN)
        while not listing.is_complete and not self.ended and not countdown.expired():
            if poll.poll(TICK * 1000):
                listing.add(self._codes.read(_CHUNK))
        return listing.text

    def stop_command(self, printed: OutputPipe) -> bool:
        """Kill the last command's processes, and the shell if it goes on. Says whether all of them were killed."""
        countdown = Countdown(STOP_SECONDS, lambda: [self.pid])

        def ask_again() -> bool:
            if countdown.expired():  # Asked first, since a shell that the signal has just woken looks starved.
                return True
            has_begun = bool(self._started_by_command())  # Until it has, the shell may ignore the signal.
            self._process.send_signal(signal.SIGURG)
            # The shell must take the signal before anything is killed. Otherwise it would go on to the command's next
            # step, or, as the signal ends `wait`, forget a job that it has just seen end.
            while processes.is_pending(self.pid, signal.SIGURG) and not self.ended:
                time.sleep(processes.PAUSE)
                if processes.is_pending(self.pid, signal.SIGURG) and countdown.expired():
                    return True
            if has_begun:
                processes.kill(self._started_by_command)
            return False

        try:
            if self.busy:
                self._exchange(b"", ask_again, printed)
            if not self.busy and not self.ended:
                processes.kill(self._started_by_command)
                self._process.send_signal(signal.SIGCHLD)  # Bash drops one that comes while a signal ends `wait`.
                self.run(REPORT_KILLS, self._mark, countdown.expired, printed)
        finally:
            if self.busy:
                self.was_killed = True
                self._process.send_signal(signal.SIGSTOP)
                processes.kill(self._started_by_command)
                self.kill()
        return processes.kill(self._started_by_command)

    def kill(self) -> None:
        """Kill the shell. Its jobs go on where they can be found later, which is on Linux."""
        if not self.ended and not processes.threads(self.pid):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Let go of a shell that has ended."""
        self._commands.close()
        self._codes.close()

    def _started_by_command(self) -> list[int]:
        """The last command's processes. Jobs of earlier commands, and what those start, have earlier marks."""
        children = [] if self.ended else processes.children(self.pid)
        unmarked = [pid for pid in children if processes.mark_of(pid) not in self._marks]
        return processes.with_descendants({*unmarked, *processes.marked([self._mark])} - {self.pid})

    def _exchange(self, sent: bytes, give_up: Callable[[], bool], printed: OutputPipe) -> int | None:
        """Send a request, and wait for an exit code until `give_up` says so."""
        unsent = memoryview(sent)
        poll = select.poll()
        poll.register(self._codes, select.POLLIN)
        poll.register(printed.reader, select.POLLIN)
        poll.register(self._commands, select.POLLOUT)
        wait = 0.0
        while True:
            code = self._process.poll()
            ready = dict(poll.poll(wait * 1000 if code is None else 0))
            if self._codes.fileno() in ready:
                if line := self._codes.read(_CHUNK):
                    reported = code_in(line, self._mark)
                    code = code if reported is None else reported
                else:
                    poll.unregister(self._codes)
            if code is not None:
                self.busy = False
                return code
            if self._commands.fileno() in ready and not (unsent := self._send(unsent)):
                poll.unregister(self._commands)
            if printed.reader in ready:
                printed.read()
            if give_up():
                return None
            wait = TICK

    def _send(self, data: memoryview) -> memoryview:
        """Write what fits, and give the rest."""
        try:
            return data[self._commands.write(data) or 0 :]
        except BrokenPipeError:
            return data[:0]
