"""Runs a command as a container would: `container.py SCRATCH TRAIT,TRAIT COMMAND...`.

It has mounts of its own, so that the file modes which an agent changes are not this machine's.
"""

import ctypes
import errno
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

from envfleet.guest import linux

USER = 1000
DEFAULT = "+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+net_bind_service,+sys_chroot,+mknod"
DEFAULT += ",+setfcap"
GRANTED = "+sys_admin,+net_admin,+sys_ptrace"
UNSHARE, LANDLOCK = 272 if os.uname().machine == "x86_64" else 97, 444


def cover(folder, scratch):
    """Changes to this folder go to the scratch one."""
    upper, work = tempfile.mkdtemp(dir=scratch), tempfile.mkdtemp(dir=scratch)
    shutil.copymode(folder, upper)
    linux.mount("overlay", str(folder), "overlay", 0, f"lowerdir={folder},upperdir={upper},workdir={work}")


def refuse(call, error):
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50000 | error), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    linux.prctl(22, 2, ctypes.addressof(program))


def main(scratch, traits, *command):
    traits = traits.split(",")
    linux.call("unshare", linux.NEWNS)
    linux.mount("none", "/", None, linux.REC | linux.PRIVATE)
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, __file__)]
    for folder in sorted({parent for path in needed for parent in path.parents}):
        if not folder.stat().st_mode & 1:
            cover(folder, scratch)
            if "user" in traits:
                folder.chmod(0o755)
    cover("/etc", scratch)
    Path("/etc/profile.d").mkdir(exist_ok=True)
    Path("/etc/profile.d/container_env_var.sh").write_text("export KEY=hidden-variable")
    linux.mount("tmpfs", "/run", "tmpfs", 0, "mode=0755")
    Path("/run/secrets/kubernetes.io").mkdir(parents=True)
    Path("/run/secrets/kubernetes.io/token").write_text("hidden-token")
    for path in ("/proc/sys", "/sys/fs/cgroup"):
        linux.bind(path, path)
        linux.make_read_only(path)
    if "granted" not in traits:
        refuse(UNSHARE, errno.EPERM)
    if "no landlock" in traits:
        refuse(LANDLOCK, errno.ENOSYS)
    capabilities = f"-all,{DEFAULT},{GRANTED}" if "granted" in traits else f"-all,{DEFAULT}"
    user = [f"--reuid={USER}", f"--regid={USER}", "--clear-groups"] if "user" in traits else []
    for floor in (trait.removeprefix("floor=") for trait in traits if trait.startswith("floor=")):
        linux.write("/proc/self/oom_score_adj", floor)  # As a container's runtime does, and then Ray.
        command = ("choom", "-n", "1000", "--", *command)
    os.execvp("setpriv", ["setpriv", f"--bounding-set={capabilities}", *user, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
