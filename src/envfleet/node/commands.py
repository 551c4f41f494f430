"""Checks an `Exec`, whichever way it came in. Pure."""

import posixpath

from envfleet.errors import SpecError
from envfleet.runtimes.box import Command
from envfleet.wire.messages import Exec

MAX_ARGUMENT = 128 * 2**10 - 1  # Linux's own limit, in bytes.


def checked_command(request: Exec, timeout: float, folder: str) -> Command:
    """The command of a request, whose `cwd` begins at `folder`. Raises SpecError if no program could be given it."""
    words = [request.command] if isinstance(request.command, str) else request.command
    if not words:
        raise SpecError("The command is an empty list.", hint="Give a shell line, or a program and its arguments.")
    if bad := [name for name in request.env if not name or "=" in name]:
        raise SpecError(f"{bad[0][:100]!r} cannot be the name of a variable.")
    for text in (*words, request.cwd, request.user, *(f"{name}={value}" for name, value in request.env.items())):
        if "\0" in text:
            raise SpecError("A command, its folder and its variables cannot hold a NUL.", hint="Send it on `stdin`.")
        if len(text.encode()) > MAX_ARGUMENT:
            message = "A shell line, an argument or a variable holds at most 128 KiB."
            raise SpecError(message, hint="Send it on `stdin`, or write it to a file.")
    cwd = posixpath.join(folder, request.cwd)
    return Command(request.command, cwd, request.user, request.env, request.stdin, timeout)
