"""Debian's Docker engine, unpacked into the test cache, in namespaces and cgroups of its own. Needs cgroup v1."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import CACHE, until

KEEPER = Path(__file__).parents[1] / "lab/kube/keeper.py"
# The engine sees only the cgroups that the keeper made, and cannot change the kernel's settings or load modules.
START = """set -e
umount -l /sys; mount -t sysfs sysfs /sys; mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
while read -r mount options; do mkdir "$mount"; mount -t cgroup -o "$options" cgroup "$mount"; done <hierarchies
for folder in /run /opt; do mount -t tmpfs -o mode=755 empty $folder; done
for folder in kernel vm fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
mkdir bin; ln -s /bin/true bin/modprobe; export PATH="$PWD/bin:$PATH"
ip link set lo up
dockerd --config-file daemon.json >log 2>&1
"""


def _unpacked():
    folder = CACHE / "docker"
    if not (folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "-qq", "download", "docker.io", "containerd", "runc"], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, folder], check=True)
        (folder / "ready").touch()
    return folder


@contextlib.contextmanager
def engine(image):
    """Gives the `docker` command and the engine's socket. The tar file `image` is there as the image `base`."""
    programs = _unpacked()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, f"docker-{os.getpid()}")).mkdir()
        socket = folder / "socket"
        settings = {"hosts": [f"unix://{socket}"], "data-root": str(folder / "data"), "group": "root"}
        settings["deprecated-key-path"] = str(folder / "key.json")
        (folder / "daemon.json").write_text(json.dumps(settings))
        env = {"PATH": f"{programs}/usr/bin:{programs}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(folder)}
        docker = [str(programs / "usr/bin/docker"), "--host", f"unix://{socket}"]
        command = [sys.executable, KEEPER, folder, "sh", "-c", START]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as keeper:

            def answers():
                assert keeper.poll() is None, "the engine did not start"
                return subprocess.run([*docker, "info"], capture_output=True).returncode == 0

            until(answers)
            subprocess.run([*docker, "import", image, "base"], check=True, stdout=subprocess.DEVNULL)
            yield docker, str(socket)
