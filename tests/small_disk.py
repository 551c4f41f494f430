"""A disk that a test can fill, in a mount namespace of its own."""

import contextlib
import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

INODES = 1000


class SmallDisk:
    """Only commands that begin with `prefix` see it at its folder. This process sees it at `path`."""

    def __init__(self, holder, folder):
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.prefix = ["nsenter", "--target", str(holder), "--mount", *as_user]
        self.path = Path(f"/proc/{holder}/root{folder}")

    def fill(self):
        with pytest.raises(OSError) as caught, open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(b"x" * 4096)
        assert caught.value.errno == errno.ENOSPC

    def use_up_inodes(self):
        with pytest.raises(OSError) as caught:
            for number in range(INODES):
                (self.path / f"filler{number}").touch()
        assert caught.value.errno == errno.ENOSPC

    def free(self):
        for file in self.path.glob("filler*"):
            file.unlink()


@contextlib.contextmanager
def small_disk(folder, size, inodes=INODES):
    """Skips the test where no such namespace can be made."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    folder.mkdir(parents=True, exist_ok=True)
    script = f'mount -t tmpfs -o size={size},nr_inodes={inodes},mode=700 tmpfs "$0" && echo mounted && read _'
    command = ["unshare", "-Urm" if os.geteuid() else "-m", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot mount in a namespace of its own")
        yield SmallDisk(holder.pid, folder.resolve())
