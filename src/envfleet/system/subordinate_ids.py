"""How a user who is not root gets the many user ids that an image's files have: as root of a user namespace.

There the user is id 0, and the user's subordinate ids follow from 1, as with rootless Podman. This file is also a
script that runs a command in such a namespace, so it uses the standard library alone.
"""

import ctypes
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

COUNT = 65536  # The subordinate ids that are needed, and that `useradd` gives.
_NEWNS, _NEWUSER = 0x20000, 0x10000000
_ALL_SLAVE = 0x84000  # The flags of mount(2) that keep our mounts from spreading to the machine's.
_TIMEOUT = 60
# A process cannot give itself these ids, so a child waits for a line, and then gives them to its parent.
_MAP = 'read _ && newuidmap "$1" 0 "$2" 1 1 "$3" "$6" && newgidmap "$1" 0 "$4" 1 1 "$5" "$6"'
_AS_ROOT = "Or run envfleet as root."


def is_real_root() -> bool:
    """Whether this process is root of the machine, and not only of a user namespace."""
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


def first_id(listing: str, user: str, uid: int) -> int | None:
    """The start of the user's first range that is large enough, in the text of /etc/subuid or /etc/subgid."""
    for line in listing.splitlines():
        match line.strip().split(":"):
            case [owner, first, count] if owner in (user, str(uid)) and first.isdecimal() and count.isdecimal():
                if int(count) >= COUNT:
                    return int(first)
    return None


def obstacle() -> tuple[str, str] | None:
    """Why `become_root` would fail and what to do about it, or None if a trial of it has worked."""
    if not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        step = "Install the package uidmap (Debian, Ubuntu) or shadow-utils (Fedora)."
        return "newuidmap and newgidmap are not installed", f"{step} {_AS_ROOT}"
    if None in _first_ids():
        ids = f"1000000-{1000000 + COUNT - 1}"
        step = f"Run `sudo usermod --add-subuids {ids} --add-subgids {ids} {_user()}`, with a range that is free."
        return f"/etc/subuid and /etc/subgid do not give {_user()} {COUNT:,} ids", f"{step} {_AS_ROOT}"
    if trouble := run(["true"], _TIMEOUT):
        step = "Allow user namespaces. On Ubuntu, set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0."
        return f"this user cannot be root of a user namespace ({trouble})", f"{step} {_AS_ROOT}"
    return None


def become_root() -> None:
    """Go on as root of new user and mount namespaces. The process must have one thread. Raises OSError."""
    first_user, first_group = _first_ids()
    if first_user is None or first_group is None:
        raise OSError(f"{_user()} has no subordinate ids")
    numbers = [os.getpid(), os.geteuid(), first_user, os.getegid(), first_group, COUNT]
    command, libc = ["/bin/sh", "-c", _MAP, "sh", *map(str, numbers)], ctypes.CDLL(None, use_errno=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as mapper:
        _check("unshare", libc.unshare(_NEWUSER | _NEWNS))
        _, said = mapper.communicate("\n", _TIMEOUT)
    if mapper.returncode:
        raise OSError(said.strip())
    _check("mount", libc.mount(b"none", b"/", None, ctypes.c_ulong(_ALL_SLAVE), None))


def run(command: list[str], timeout: float | None = None) -> str:
    """Run a command as root of such a namespace. Gives "" if it succeeded, and otherwise why not."""
    script = [sys.executable, "-I", "-S", __file__, *command]
    try:
        done = subprocess.run(script, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"it took over {timeout:g}s"
    if done.returncode == 0:
        return ""
    return done.stderr.decode(errors="replace").strip() or f"it exited with code {done.returncode}"


def _first_ids() -> list[int | None]:
    files = [Path("/etc/subuid"), Path("/etc/subgid")]
    listings = [file.read_text(errors="replace") if os.access(file, os.R_OK) else "" for file in files]
    return [first_id(listing, _user(), os.geteuid()) for listing in listings]


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _check(call: str, result: int) -> None:
    if result < 0:
        raise OSError(f"{call}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        become_root()
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
