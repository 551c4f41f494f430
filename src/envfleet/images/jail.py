"""A script that runs one program with a root folder of its own, which holds only what a `Plan` lists.

The plan is the JSON on its standard input, since it may hold secrets. The program is the first process of a PID
namespace, and dies with the agent. So whatever it started or mounted goes when it does. This uses only the standard
library.
"""

import contextlib
import ctypes
import json
import os
import platform
import signal
import sys
from typing import TypedDict

FAILED = 113  # The exit code if the program could not be started.
_NEWNS, _NEWUSER, _NEWPID, _NEWNET = 0x20000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_PROGRAMS, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_DETACH = 2
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_HERE, _COPY, _NO_PATH, _FROM_DESCRIPTOR, _ID_MAPPED = -100, 0x1, 0x1000, 0x4, 0x100000
_SET_PARENT_DEATH_SIGNAL = 1
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# By their bits. Without one of the first seven, skopeo starts itself again in a user namespace, here without end.
_NEEDED_CAPABILITIES = {"CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "FSETID": 4, "SYS_ADMIN": 21, "MKNOD": 27}
_NEEDED_CAPABILITIES |= {"SETFCAP": 31, "SYS_CHROOT": 18}
_libc = ctypes.CDLL(None, use_errno=True)


class Plan(TypedDict):
    """What to run. `writable`, `readable` and `files` are by their paths in the new root, which is made at `root`.

    `cgroups` are the files by which to join them, `network` is the descriptor of a namespace, and `output` is a file
    in the new root for the standard output, or "". With an `id_map` the program is root only in a user namespace that
    has that map, and sees the `writable` folders with their ids mapped alike.
    """

    agent: int
    command: list[str]
    variables: dict[str, str]
    root: str
    writable: dict[str, str]
    readable: dict[str, str]
    files: dict[str, str]
    cgroups: list[str]
    network: int | None
    output: str
    id_map: str


def require_capabilities() -> None:
    """Raise OSError unless this process has the capabilities that buildah and skopeo need."""
    with open("/proc/self/status") as status:
        held = int(status.read().partition("CapEff:")[2].split()[0], 16)
    if missing := [f"CAP_{name}" for name, bit in _NEEDED_CAPABILITIES.items() if not held >> bit & 1]:
        raise OSError(f"its agent lacks {', '.join(missing)}, which its container or pod must be given")


def _check(result: int, action: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    _check(_libc.mount(*arguments), f"mount {source}")


def _syscall(action: str, *arguments: object) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    _check(result, action)
    return result


def _bind(source: str, target: str, user_namespace: int | None = None) -> None:
    if user_namespace is None:
        _mount(source, target, "", _BIND | _RECURSIVE)
        return
    copy = _syscall(f"copy the mount of {source}", _OPEN_TREE, _HERE, os.fsencode(source), _COPY | os.O_CLOEXEC)
    request = (ctypes.c_uint64 * 4)(_ID_MAPPED, 0, 0, user_namespace)
    _syscall(f"map the ids of {source}", _MOUNT_SETATTR, copy, b"", _NO_PATH, request, ctypes.sizeof(request))
    _syscall(f"mount {source}", _MOVE_MOUNT, copy, b"", _HERE, os.fsencode(target), _FROM_DESCRIPTOR)


def _write(file: str, text: str) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "w") as opened:
        opened.write(text)


def _new_user_namespace(id_map: str) -> int:
    """Returns its descriptor. A child makes it, since only a process outside may write such a map."""
    if not (child := os.fork()):
        _die_with_parent()
        _check(_libc.unshare(_NEWUSER), "make a user namespace")
        signal.raise_signal(signal.SIGSTOP)
        os._exit(0)
    if not os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
        sys.exit(FAILED)
    try:
        for name in ("uid_map", "gid_map"):
            _write(f"/proc/{child}/{name}", id_map)
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _become_root_of(user_namespace: int) -> None:
    _check(_libc.setns(user_namespace, _NEWUSER), "enter the user namespace")
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    _check(_libc.unshare(_NEWNS), "unshare")  # It may mount only in a namespace of its own.


def _make_root(plan: Plan, user_namespace: int | None) -> None:
    root = plan["root"]
    _mount("none", "/", "", _RECURSIVE | _PRIVATE)
    _mount("tmpfs", root, "tmpfs", _NO_SUID, "mode=755,size=64m")
    system = {path: path for path in ("/sys", *(f"/dev/{name}" for name in _DEVICES)) if os.path.exists(path)}
    for target, source in (plan["writable"] | plan["readable"] | system).items():
        if os.path.isdir(source):
            os.makedirs(root + target, exist_ok=True)
        else:
            _write(root + target, "")
    for target, text in plan["files"].items():
        _write(root + target, text)
    os.mkdir(f"{root}/proc")
    if plan["id_map"]:
        owner = int(plan["id_map"].split()[1])
        for folder, _, files in os.walk(root):
            for name in (".", *files):
                os.chown(os.path.join(folder, name), owner, owner)
    for target, source in plan["writable"].items():
        _bind(source, root + target, user_namespace)
    for target, source in plan["readable"].items():
        _bind(source, root + target)
        kept = os.statvfs(source).f_flag & _NO_PROGRAMS  # A user namespace may not drop this.
        _mount("none", root + target, "", _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | _NO_DEVICES | kept)
    for target, source in system.items():
        _bind(source, root + target)
    _mount("tmpfs", f"{root}/sys/fs/cgroup", "tmpfs", _READ_ONLY)
    _mount("proc", f"{root}/proc", "proc", _NO_SUID | _NO_DEVICES | _NO_PROGRAMS)
    os.chdir(root)
    _syscall("pivot_root", _PIVOT_ROOT[platform.machine()], b".", b".")
    _check(_libc.umount2(b".", _DETACH), "umount")
    os.chdir("/")


def _die_with_parent() -> None:
    _check(_libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0), "prctl")


def main() -> int:
    """Run the program, and return its exit code."""
    plan: Plan = json.load(sys.stdin)
    _die_with_parent()
    if os.getppid() != plan["agent"]:
        return FAILED
    require_capabilities()
    os.umask(0o022)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for file in plan["cgroups"]:
        _write(file, "0")
    if plan["network"] is not None:
        _check(_libc.setns(plan["network"], _NEWNET), "setns")
        os.close(plan["network"])
    user_namespace = _new_user_namespace(plan["id_map"]) if plan["id_map"] else None
    _check(_libc.unshare(_NEWPID), "unshare")
    parent_end, parent_alive = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # getppid() cannot see out of the namespace.
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code if code >= 0 else 128 - code
    os.close(parent_alive)
    _check(_libc.unshare(_NEWNS), "unshare")
    _make_root(plan, user_namespace)
    if user_namespace is not None:
        _become_root_of(user_namespace)
    _die_with_parent()  # A change of user would undo this.
    with contextlib.suppress(BlockingIOError):
        os.read(parent_end, 1)
        return FAILED
    if plan["output"]:
        os.dup2(os.open(plan["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a build's steps would too.
        signal.signal(number, signal.SIG_DFL)
    os.execve(plan["command"][0], plan["command"], plan["variables"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        print(f"This node cannot confine the programs that handle images: {error}", file=sys.stderr)
        sys.exit(FAILED)
