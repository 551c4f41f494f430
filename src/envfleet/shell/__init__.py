"""Tools for working in a workspace from a shell. Standard library only: this runs in the environment's virtualenv."""

import contextlib
import itertools
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from envfleet.environment import tool

MAX_EDITED = 64 * 2**20
MAX_SEARCHED = 200_000
_CHUNK = 2**16
_UNSEARCHED = {".git", ".venv", "__pycache__", "node_modules"}
# Models write \d and lazy quantifiers. GNU grep needs -P for them; the grep of macOS takes them with -E.
_GREP = ["grep", "-HnI", "-P" if sys.platform == "linux" else "-E"]


class ShellTools:
    """A mixin that gives an `Environment` the tools bash, read, write, edit and search.

    A call leaves no thread or process behind, so the rollout can be forked between calls.
    """

    workspace: Path
    shell_timeout: float = 60
    shell_max_timeout: float = 240
    shell_max_output: int = 30_000

    @tool
    def bash(self, command: str, timeout: float | None = None) -> str:
        """Run a command in a new bash shell, in the workspace, and return what it prints.

        Files last from call to call; variables, `cd` and background jobs do not. `timeout` is in seconds.
        """
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
        wanted = timeout or self.shell_timeout
        capped = ""
        if wanted > self.shell_max_timeout:
            capped = f"[timeout lowered to the maximum, {self.shell_max_timeout:g}s]"
        # The command goes by standard input, since an argument holds only 128 KiB.
        text, code = self._run(["bash", "-c", 'eval "$(cat)"'], _encode(command), wanted, capped)
        return _joined(text, _ending(code), capped) or "[no output]"

    @tool(concurrent=True)
    def read(self, path: str, offset: int = 1, limit: int = 2000) -> str:
        """Read a text file of the workspace, with line numbers: at most `limit` lines, from line `offset` on."""
        if offset < 1 or limit < 1:
            raise ValueError("offset and limit must be at least 1.")
        shown: list[str] = []
        room = self.shell_max_output
        with _as_named(path), open(self._file(path), "rb") as file:
            if b"\0" in file.read(8192):
                raise ValueError(f"{path} is not a text file. Inspect it with bash.")
            file.seek(0)
            for number, line in itertools.islice(enumerate(_lines(file, room + 1), 1), offset - 1, None):
                if len(shown) == limit or (shown and len(line) + 8 > room):
                    return _joined(*shown, f"[output limit reached: go on with offset={number}]")
                shown.append(f"{number:6}\t" + line[:room].decode(errors="replace").rstrip("\r\n"))
                if len(line) > room:
                    shown[-1] += f"\n[output limit reached: line {number} is cut at {room} bytes]"
                room -= len(line) + 8
        return _joined(*shown) or ("[empty file]" if offset == 1 else f"[the file has fewer than {offset} lines]")

    @tool
    def write(self, path: str, content: str) -> str:
        """Create or overwrite a file of the workspace, making the folders it needs."""
        with _as_named(path):
            file = self._file(path)
            file.parent.mkdir(parents=True, exist_ok=True)
            return f"Wrote {file.write_bytes(_encode(content))} bytes to {path}."

    @tool
    def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `replace_all` is set."""
        if not old:
            raise ValueError("old must not be empty. Use write to create a file.")
        with _as_named(path):
            file = self._file(path)
            if file.stat().st_size > MAX_EDITED:
                raise ValueError(f"{path} is over {MAX_EDITED // 2**20} MiB. Change it with bash.")
            data, before, after = file.read_bytes(), _encode(old), _encode(new)
            if data.count(b"\r\n") == data.count(b"\n") > 0 and b"\r" not in before + after:
                before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")  # `read` hides the CRs.
            count = data.count(before)
            if not count:
                raise ValueError(f"The text was not found in {path}. It must match exactly, whitespace included.")
            if count > 1 and not replace_all:
                raise ValueError(f"The text occurs {count} times in {path}. Give more of it, or set replace_all.")
            if len(data) + count * (len(after) - len(before)) > MAX_EDITED:
                raise ValueError(f"{path} would grow to over {MAX_EDITED // 2**20} MiB. Change it with bash.")
            file.write_bytes(data.replace(before, after))
        noun = "occurrence" if count == 1 else "occurrences"
        return f"Replaced {count} {noun} in {path}."

    @tool(concurrent=True)
    def search(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that match a regular expression, in the text files under `path` whose names match `glob`."""
        start, root = self._inside(path), self.workspace.resolve()
        if not start.exists():
            raise FileNotFoundError(f"{path}: No such file or directory")
        # grep does the matching, because Python's `re` cannot be stopped when a pattern backtracks for ever.
        grep = [*_GREP, "-e", pattern, "--"]
        complaint, code = self._run(grep, b"", self.shell_timeout)
        if code > 1:
            raise ValueError(f"The pattern is not valid. {complaint.strip()}")
        names = (file.relative_to(root) for file in _files(start))
        found = list(itertools.islice((name for name in names if name.match(glob.removeprefix("**/"))), MAX_SEARCHED))
        text = self._run(["xargs", "-0", *grep], b"\0".join(map(bytes, found)), self.shell_timeout)[0] if found else ""
        partial = f"[only the first {MAX_SEARCHED} files were searched]" if len(found) == MAX_SEARCHED else ""
        return _joined(text or "[no matches]", partial)

    def _inside(self, path: str) -> Path:
        root = self.workspace.resolve()
        full = Path(os.path.realpath(root / path))
        if not full.is_relative_to(root):
            raise PermissionError(f"{path} is outside the workspace.")
        return full

    def _file(self, path: str) -> Path:
        full = self._inside(path)
        if full.exists() and not full.is_file():  # Opening a named pipe would wait for ever.
            raise ValueError(f"{path} is {'a folder' if full.is_dir() else 'not a regular file'}.")
        return full

    def _run(self, command: list[str], given: bytes, timeout: float, note: str = "") -> tuple[str, int]:
        timeout = min(timeout, self.shell_max_timeout)
        output = _Output(self.shell_max_output)
        code = _run(command, given, self.workspace, timeout, output)
        if code is None:
            raise TimeoutError(_joined(str(output), f"[timed out after {timeout:g}s, and was killed]", note))
        return str(output), code


class _Output:
    """The start and the end of a stream, in bounded memory. The end is where a failing build says why."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        """Take more of the stream, and drop from its middle what is over the limit."""
        self._kept += data
        excess = max(len(self._kept) - self._limit, 0)
        del self._kept[self._limit // 2 : self._limit // 2 + excess]
        self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[output limit reached: {self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[: self._limit // 2] + gap + self._kept[self._limit // 2 :]).decode(errors="replace")


def _run(command: list[str], given: bytes, folder: Path, timeout: float, output: _Output) -> int | None:
    """The exit code, or None at the timeout."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    # The guard leads the command's process group, and ends it if this process is killed in mid-call.
    guarding = ["/bin/sh", "-c", "read _; kill -9 0"]
    with (
        tempfile.TemporaryFile() as stdin,
        subprocess.Popen(guarding, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0) as guard,
    ):
        stdin.write(given)
        stdin.seek(0)
        with subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PATH": path, "PWD": str(folder)},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=guard.pid,
        ) as process:
            try:
                return _follow(process, time.monotonic() + timeout, output)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)
                process.kill()  # It may have left the group.


def _follow(process: "subprocess.Popen[bytes]", deadline: float, output: _Output) -> int | None:
    assert process.stdout
    # A background job may hold the pipe open, so once the command has ended only a pipe's worth more is read.
    last_reads = 16
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while last_reads and (left := deadline - time.monotonic()) > 0:
            ended = process.poll() is not None
            if selector.select(0 if ended else min(left, 0.05)):
                if not (data := os.read(process.stdout.fileno(), _CHUNK)):
                    break
                output.add(data)
                if ended:
                    last_reads -= 1
            elif ended:
                break
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None


def _ending(code: int) -> str:
    if code < 0:
        return f"[killed by signal {-code}]"
    return f"[exit code {code}]" if code else ""


def _lines(file: IO[bytes], longest: int) -> Iterator[bytes]:
    while line := file.readline(longest):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(_CHUNK)


def _files(start: Path) -> Iterator[Path]:
    """Sorted, so that a replay on another machine gives the same text."""
    if start.is_file():
        yield start
    for folder, folders, names in os.walk(start):
        folders[:] = sorted(set(folders) - _UNSEARCHED)
        files = (Path(folder, name) for name in sorted(names))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


@contextlib.contextmanager
def _as_named(path: str) -> Iterator[None]:
    """Errors name a file as the model did: the workspace's own path differs from rollout to rollout."""
    try:
        yield
    except OSError as error:
        if error.strerror:
            raise type(error)(f"{path}: {error.strerror}") from None
        raise


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _joined(*parts: str) -> str:
    *leading, last = [part for part in parts if part] or [""]
    return "".join(part.removesuffix("\n") + "\n" for part in leading) + last
