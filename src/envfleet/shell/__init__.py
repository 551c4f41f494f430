"""Tools for working in a workspace from a shell. Standard library only: this runs in the environment's virtualenv."""

import itertools
import os
from pathlib import Path

from envfleet.environment import tool
from envfleet.shell import files, shortages
from envfleet.shell.command import run_in_new_shell
from envfleet.shell.grep import Grep
from envfleet.shell.lasting import LastingShell
from envfleet.shell.output import encode, joined

MAX_EDITED = 64 * 2**20
MAX_SEARCHED = 200_000
# What the model is told of `bash` in a class that sets `shell_lasting`.
LASTING_DESCRIPTION = """Run a command in your bash shell, and return what it prints.

The shell starts in the workspace. Files, `cd`, variables, functions and background jobs last from call to call;
`set -e`, `-u` and `-x` do not. What a job prints later comes with the next result.
Standard input is empty. `timeout` is in seconds."""


class ShellTools:
    """A mixin that gives an `Environment` the tools bash, read, write, edit and search.

    A call leaves no thread or process behind, so the rollout can be forked between calls. A class that sets
    `shell_lasting` has one shell for all of a rollout's commands instead.
    """

    workspace: Path
    shell_timeout: float = 60
    shell_max_timeout: float = 240
    shell_max_output: int = 30_000
    shell_lasting: bool = False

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
        shell = lasting_shell_of(self) if is_lasting(type(self)) else None
        run = run_in_new_shell if shell is None or shell.set_aside else shell.run
        try:
            with shortages.noted_for(self):
                text = run(command, self.workspace, min(wanted, self.shell_max_timeout), self.shell_max_output)
        except TimeoutError as error:
            raise TimeoutError(joined(str(error), capped)) from None
        return joined(text, capped) or "[no output]"

    @tool(concurrent=True)
    def read(self, path: str, offset: int = 1, limit: int = 2000) -> str:
        """Read a text file of the workspace, with line numbers: at most `limit` lines, from line `offset` on."""
        if offset < 1 or limit < 1:
            raise ValueError("offset and limit must be at least 1.")
        shown: list[str] = []
        room = self.shell_max_output
        with shortages.noted_for(self), files.as_named(path), open(self._file(path), "rb") as file:
            if b"\0" in file.read(8192):
                raise ValueError(f"{path} is not a text file. Inspect it with bash.")
            file.seek(0)
            for number, line in itertools.islice(enumerate(files.lines(file, room + 1), 1), offset - 1, None):
                if len(shown) == limit or (shown and len(line) + 8 > room):
                    return joined(*shown, f"[output limit reached: go on with offset={number}]")
                shown.append(f"{number:6}\t" + line[:room].decode(errors="replace").rstrip("\r\n"))
                if len(line) > room:
                    shown[-1] += f"\n[output limit reached: line {number} is cut at {room} bytes]"
                room -= len(line) + 8
        return joined(*shown) or ("[empty file]" if offset == 1 else f"[the file has fewer than {offset} lines]")

    @tool
    def write(self, path: str, content: str) -> str:
        """Create or overwrite a file of the workspace, making the folders it needs."""
        with shortages.noted_for(self), files.as_named(path):
            file = self._file(path)
            file.parent.mkdir(parents=True, exist_ok=True)
            return f"Wrote {file.write_bytes(encode(content))} bytes to {path}."

    @tool
    def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `replace_all` is set."""
        if not old:
            raise ValueError("old must not be empty. Use write to create a file.")
        with shortages.noted_for(self), files.as_named(path):
            file = self._file(path)
            if file.stat().st_size > MAX_EDITED:
                raise ValueError(f"{path} is over {MAX_EDITED // 2**20} MiB. Change it with bash.")
            data, before, after = file.read_bytes(), encode(old), encode(new)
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
        with shortages.noted_for(self):
            grep = Grep(pattern, self.workspace, min(self.shell_timeout, self.shell_max_timeout), self.shell_max_output)
            names = (file.relative_to(root) for file in files.to_search(start))
            wanted = (bytes(name) for name in names if name.match(glob.removeprefix("**/")))
            found = list(itertools.islice(wanted, MAX_SEARCHED))
            text = grep.matches(found)
        partial = f"[only the first {MAX_SEARCHED} files were searched]" if len(found) == MAX_SEARCHED else ""
        return joined(text or "[no matches]", partial)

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


def is_lasting(cls: type) -> bool:
    """Whether a class has opted in to a lasting shell."""
    return issubclass(cls, ShellTools) and cls.shell_lasting is True


def lasting_shell_of(tools: ShellTools) -> LastingShell:
    """The lasting shell of an instance. It has no process until its first command."""
    shell: LastingShell = vars(tools).setdefault("_envfleet_lasting_shell", LastingShell())
    return shell
