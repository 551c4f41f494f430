"""An emulated machine with Debian's kernel and cgroup v2 only. It has this one's files, read-only, and no network."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile

import pytest

from support import CACHE, ROOT, peer_python

KERNEL = "linux-image-amd64"
# virtme caches no file, which makes an import take a minute. So the busy folders are mounted again, with a cache.
SECOND_EXPORT = "-virtfs local,path=/,mount_tag=cached,security_model=none,readonly=on,multidevs=remap"
BUSY_FOLDERS = (ROOT, sysconfig.get_path("stdlib"), "/usr/bin", "/usr/lib/x86_64-linux-gnu")
PREPARE = [
    "mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 cached /mnt",
    *(shlex.join(["mount", "--bind", f"/mnt{folder}", str(folder)]) for folder in BUSY_FOLDERS),
    "modprobe tun",
    "echo +memory +pids +cpu > /sys/fs/cgroup/cgroup.subtree_control",  # As systemd does.
    shlex.join(["cd", str(ROOT)]),
]


def run(command, timeout, disk=None, **variables):
    """Run a command there as root, in the repository. Python is about 15 times slower than here.

    `disk` is a file with an ext4 in it, which is mounted at /var/tmp.
    """
    missing = [name for name in ("qemu-system-x86_64", "busybox", "udevadm", "apt-get") if not shutil.which(name)]
    if (missing or platform.machine() != "x86_64") and not os.environ.get("ENVFLEET_TEST_SANDBOX"):
        pytest.skip("needs Debian on x86-64, with qemu-system-x86, busybox-static, kmod and udev")
    variables |= {"PATH": "/usr/sbin:/usr/bin", "PYTHONPATH": "tests", "HOME": "/var/tmp/home"}
    inside = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)])
    drive = ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"] if disk else []
    mount_disk = ["modprobe -a virtio_blk ext4", "mount /dev/vda /var/tmp", "chmod 1777 /var/tmp"] if disk else []
    virtme = [
        peer_python("virtme", "virtme-ng==1.42").with_name("virtme-run"),
        *("--kimg", next(_kernel().glob("boot/vmlinuz-*")), "--mods=use", "--kopt=mitigations=off"),
        *("--memory=3G", "--cpus=2", "--disable-kvm", "--force-9p"),
        *("--overlay-rwdir=/tmp", "--overlay-rwdir=/usr/lib"),  # The second is for /lib/modules.
        *("--script-sh", " && ".join([*PREPARE, *mount_disk, inside])),
        *("--qemu-opts", *SECOND_EXPORT.split(), *drive),
    ]
    # `timeout` also ends QEMU, which is in its process group.
    return subprocess.run(["timeout", str(timeout), *virtme], input="", capture_output=True, text=True)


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
