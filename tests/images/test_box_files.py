"""What the agent reads of an image box, tried on a plain folder and a plain process."""

import asyncio
import errno
import os
import subprocess
import sys

import pytest

from envfleet import RolloutLost, WorkspaceError
from envfleet.runtimes.image.files import BoxFiles
from envfleet.runtimes.image.meter import Meter
from envfleet.runtimes.image.places import Places
from support import write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="image boxes need Linux")


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENOMEM, errno.EIO])
def test_the_nodes_trouble_is_not_taken_for_a_missing_file(tmp_path, monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    write_files(tmp_path, {"box/app/own": "", "reward/app/test": ""})
    files = BoxFiles(os.open(tmp_path / "box", os.O_RDONLY), "/", os.getuid())
    with pytest.raises(WorkspaceError):
        files.open("/app/absent")
    with monkeypatch.context() as patch:
        patch.setattr(os, "dup", fail)
        for action in (lambda: files.resolve("/app"), Places(files, tmp_path / "reward", ()).make):
            with pytest.raises(RolloutLost, match=os.strerror(number)):
                action()
    files.close()


async def test_many_open_files_are_all_measured_while_the_loop_runs(tmp_path):
    script = "import os, sys, tempfile; [os.dup(0) for _ in range(900)]; "
    script += "last = tempfile.TemporaryFile(dir=sys.argv[1]); last.write(b'x' * 2**20); os.fsync(last); "
    script += "print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        loop_ran = asyncio.Event()
        asyncio.get_running_loop().call_soon(loop_ran.set)
        usage = await Meter(None).usage(lambda: [holder.pid])
    assert usage.unnamed >= 2**20 and loop_ran.is_set()
