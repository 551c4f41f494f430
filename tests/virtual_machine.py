"""An emulated machine with Debian's kernel and cgroup v2 only. It has this one's files, read-only, and no network."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile

import pytest

from support import CACHE, ROOT, peer_python

KERNEL = "linux-image-amd64"
# What systemd does on a real machine.
PREPARE = "echo +memory +pids +cpu > /sys/fs/cgroup/cgroup.subtree_control && modprobe tun"


def run(command, timeout, **variables):
    """Run a command there as root, in the repository. Python is about 15 times slower than here."""
    missing = [name for name in ("qemu-system-x86_64", "busybox", "udevadm", "apt-get") if not shutil.which(name)]
    if (missing or platform.machine() != "x86_64") and not os.environ.get("ENVFLEET_TEST_SANDBOX"):
        pytest.skip("needs Debian on x86-64, with qemu-system-x86, busybox-static, kmod and udev")
    variables |= {"PATH": "/usr/sbin:/usr/bin", "PYTHONPATH": "tests", "ENVFLEET_CACHE": "/var/tmp/cache"}
    inside = ["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
    virtme = peer_python("virtme", "virtme-ng==1.42").with_name("virtme-run")
    options = {
        "--kimg": next(_kernel().glob("boot/vmlinuz-*")),
        "--mods": "use",
        "--memory": "3G",
        "--cpus": 2,
        "--cwd": ROOT,
        "--overlay-rwdir": "/tmp",
        "--kopt": "mitigations=off",
        "--script-sh": f"{PREPARE} && {shlex.join(inside)}",
    }
    flags = ["--disable-kvm", "--force-9p", *(f"{name}={value}" for name, value in options.items())]
    flags.append("--overlay-rwdir=/usr/lib")  # So that /lib/modules can be made.
    # `timeout` also ends QEMU, which is in its process group.
    return subprocess.run(["timeout", str(timeout), virtme, *flags], input="", capture_output=True, text=True)


def _kernel():
    """The files of the current kernel package, which is unpacked and not installed."""
    depends = subprocess.run(["apt-cache", "depends", KERNEL], capture_output=True, text=True, check=True).stdout
    package = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    if not (CACHE / package).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            script = 'apt-get -qq -o Acquire::Retries=3 download "$0" && dpkg-deb --extract *.deb files'
            subprocess.run(["sh", "-c", script, package], cwd=folder, check=True)
            os.rename(f"{folder}/files", CACHE / package)
    return CACHE / package
