"""Tools for working in a workspace from a shell. Standard library only: this runs in the environment's virtualenv."""

import itertools
import os
from pathlib import Path
from typing import Any

from envfleet.environment import note_fault, tool
from envfleet.errors import FleetError, copy_of
from envfleet.shell import files, shortages
from envfleet.shell.command import run_in_new_shell
from envfleet.shell.countdown import allowed
from envfleet.shell.grep import MAX_SEARCHED, Grep, is_wanted, searched
from envfleet.shell.lasting import LastingShell
from envfleet.shell.output import encode, joined

# What the model is told of `bash` in a class that sets `shell_lasting`, and in an image box.
LASTING_DESCRIPTION = """Run a command in your bash shell, and return what it prints.

The shell starts in the workspace. Files, `cd`, variables, functions and background jobs last from call to call;
`set -e`, `-u` and `-x` do not. What a job prints later comes with the next result.
Standard input is empty. `timeout` is in seconds."""
NO_OUTPUT = "[no output]"
_BOX = "_envfleet_box_tools"


class ShellTools:
    """A mixin that gives an `Environment` the tools bash, read, write, edit and search.

    A call leaves no thread or process behind, so the rollout can be forked between calls. A class that sets
    `shell_lasting` has one shell for all of a rollout's commands instead. In a rollout with an image, the tools act in
    the image's box.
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
        if _BOX in vars(self):
            return _use_in_box(self, "bash", command=command, timeout=timeout)
        seconds, capped = allowed(timeout, self.shell_timeout, self.shell_max_timeout)
        shell = lasting_shell_of(self) if is_lasting(type(self)) else None
        run = run_in_new_shell if shell is None or shell.set_aside else shell.run
        try:
            with shortages.noted_for(self):
                text = run(command, self.workspace, seconds, self.shell_max_output)
        except TimeoutError as error:
            raise TimeoutError(joined(str(error), capped)) from None
        return joined(text, capped) or NO_OUTPUT

    @tool(concurrent=True)
    def read(self, path: str, offset: int = 1, limit: int = 2000) -> str:
        """Read a text file of the workspace, with line numbers: at most `limit` lines, from line `offset` on."""
        if _BOX in vars(self):
            return _use_in_box(self, "read", path=path, offset=offset, limit=limit)
        files.check_range(offset, limit)
        with shortages.noted_for(self), files.as_named(path), open(self._file(path), "rb") as file:
            if b"\0" in file.read(files.TEXT_SAMPLE):
                raise files.not_text(path)
            file.seek(0)
            lines = itertools.islice(files.lines(file, self.shell_max_output + 1), offset - 1, None)
            return files.numbered(lines, offset, limit, self.shell_max_output)

    @tool
    def write(self, path: str, content: str) -> str:
        """Create or overwrite a file of the workspace, making the folders it needs."""
        if _BOX in vars(self):
            return _use_in_box(self, "write", path=path, content=content)
        with shortages.noted_for(self), files.as_named(path):
            file = self._file(path)
            file.parent.mkdir(parents=True, exist_ok=True)
            return files.wrote(path, file.write_bytes(encode(content)))

    @tool
    def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `replace_all` is set."""
        if _BOX in vars(self):
            return _use_in_box(self, "edit", path=path, old=old, new=new, replace_all=replace_all)
        files.check_old(old)
        with shortages.noted_for(self), files.as_named(path):
            file = self._file(path)
            files.check_edited_size(path, file.stat().st_size)
            data, text = files.edited(path, file.read_bytes(), old, new, replace_all)
            file.write_bytes(data)
        return text

    @tool(concurrent=True)
    def search(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that match a regular expression, in the text files under `path` whose names match `glob`."""
        if _BOX in vars(self):
            return _use_in_box(self, "search", pattern=pattern, path=path, glob=glob)
        start, root = self._inside(path), self.workspace.resolve()
        if not start.exists():
            raise FileNotFoundError(f"{path}: No such file or directory")
        with shortages.noted_for(self):
            grep = Grep(pattern, self.workspace, min(self.shell_timeout, self.shell_max_timeout), self.shell_max_output)
            names = (file.relative_to(root) for file in files.to_search(start))
            wanted = (bytes(name) for name in names if is_wanted(name, glob))
            found = list(itertools.islice(wanted, MAX_SEARCHED))
            return searched(grep.matches(found), len(found))

    def _inside(self, path: str) -> Path:
        root = self.workspace.resolve()
        full = Path(os.path.realpath(root / path))
        if not full.is_relative_to(root):
            raise PermissionError(f"{path} is outside the workspace.")
        return full

    def _file(self, path: str) -> Path:
        full = self._inside(path)
        if full.exists() and not full.is_file():  # Opening a named pipe would wait for ever.
            raise files.not_a_file(path, full.is_dir())
        return full


def is_lasting(cls: type) -> bool:
    """Whether a class has opted in to a lasting shell."""
    return issubclass(cls, ShellTools) and cls.shell_lasting is True


def lasting_shell_of(tools: ShellTools) -> LastingShell:
    """The lasting shell of an instance. It has no process until its first command."""
    shell: LastingShell = vars(tools).setdefault("_envfleet_lasting_shell", LastingShell())
    return shell


def act_in_box(instance: object, client: Any) -> None:
    """Have an instance's shell tools, if it has them, act through this `guest.box_tools.BoxToolClient`."""
    if isinstance(instance, ShellTools):
        vars(instance)[_BOX] = client


def _use_in_box(tools: ShellTools, name: str, **args: Any) -> str:
    limits = {
        "timeout": tools.shell_timeout,
        "max_timeout": tools.shell_max_timeout,
        "max_output": tools.shell_max_output,
    }
    try:
        text: str = vars(tools)[_BOX].use(name, args, limits)
    except FleetError as fault:
        if hasattr(tools, "rollout_id"):
            note_fault(tools.rollout_id, copy_of(fault))  # The environment's code may catch it.
        raise
    return text
