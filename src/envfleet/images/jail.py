"""A script that runs one program with a root folder of its own, which holds only what a `Plan` lists.

The plan is the JSON on its standard input, since it may hold secrets. The program is the first process of a PID
namespace, and dies with the agent. So whatever it started or mounted goes when it does. This uses no package but
envfleet.
"""

import contextlib
import json
import os
import platform
import signal
import sys
from typing import TypedDict

from envfleet.images import syscalls
from envfleet.images.syscalls import BIND, NO_DEVICES, NO_PROGRAMS, NO_SUID, PRIVATE, READ_ONLY, RECURSIVE, REMOUNT

# How it is started. Without `site` Python starts sooner, and must be told where envfleet is.
_START = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_module(sys.argv[2], run_name='__main__')"
COMMAND = (sys.executable, "-I", "-S", "-c", _START, __file__.rsplit("/", 3)[0], "envfleet.images.jail")
FAILED = 113  # The exit code if the program could not be started.
_DETACH = 2
_SET_PARENT_DEATH_SIGNAL = 1
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# By their bits. Without one of the first seven, skopeo starts itself again in a user namespace, here without end.
_NEEDED_CAPABILITIES = {"CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "FSETID": 4, "SYS_ADMIN": 21, "MKNOD": 27}
_NEEDED_CAPABILITIES |= {"SETFCAP": 31, "SYS_CHROOT": 18}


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


def _mount(source: str, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    syscalls.mount(f"mount {source}", source, target, kind, flags, options)


def _bind(source: str, target: str, user_namespace: int | None = None) -> None:
    if user_namespace is None:
        _mount(source, target, None, BIND | RECURSIVE)
        return
    copy = syscalls.copy_mount(source)
    syscalls.map_ids(f"map the ids of {source}", copy, user_namespace)
    syscalls.attach(copy, target)


def _write(file: str, text: str) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "w") as opened:
        opened.write(text)


def _new_user_namespace(id_map: str) -> int:
    """Returns its descriptor. A child makes it, since only a process outside may write such a map."""
    if not (child := os.fork()):
        _die_with_parent()
        syscalls.call("make a user namespace", "unshare", syscalls.NEW_USERS)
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
    syscalls.call("enter the user namespace", "setns", user_namespace, syscalls.NEW_USERS)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    syscalls.call("unshare", "unshare", syscalls.NEW_MOUNTS)  # It may mount only in a namespace of its own.


def _make_root(plan: Plan, user_namespace: int | None) -> None:
    root = plan["root"]
    _mount("none", "/", None, RECURSIVE | PRIVATE)
    _mount("tmpfs", root, "tmpfs", NO_SUID, "mode=755,size=64m")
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
        kept = os.statvfs(source).f_flag & NO_PROGRAMS  # A user namespace may not drop this.
        _mount("none", root + target, None, REMOUNT | BIND | READ_ONLY | NO_SUID | NO_DEVICES | kept)
    for target, source in system.items():
        _bind(source, root + target)
    _mount("tmpfs", f"{root}/sys/fs/cgroup", "tmpfs", READ_ONLY)
    _mount("proc", f"{root}/proc", "proc", NO_SUID | NO_DEVICES | NO_PROGRAMS)
    os.chdir(root)
    syscalls.call("pivot_root", "syscall", _PIVOT_ROOT[platform.machine()], b".", b".")
    syscalls.call("umount", "umount2", b".", _DETACH)
    os.chdir("/")


def _die_with_parent() -> None:
    syscalls.call("prctl", "prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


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
        syscalls.call("setns", "setns", plan["network"], syscalls.NEW_NETWORK)
        os.close(plan["network"])
    user_namespace = _new_user_namespace(plan["id_map"]) if plan["id_map"] else None
    syscalls.call("unshare", "unshare", syscalls.NEW_PIDS)
    parent_end, parent_alive = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # getppid() cannot see out of the namespace.
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code if code >= 0 else 128 - code
    os.close(parent_alive)
    syscalls.call("unshare", "unshare", syscalls.NEW_MOUNTS)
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
