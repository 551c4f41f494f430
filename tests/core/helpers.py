import asyncio
import contextlib
import os
import shutil
import uuid

import psutil
import pytest

from envfleet import WorkspaceError
from support import eventually


def as_user(*more):
    """A prefix under which the agent is not root, yet owns the tests' files."""
    if os.geteuid() or not shutil.which("unshare"):
        pytest.skip("needs root and util-linux")
    return ["unshare", "--user", *more]


async def require_sandbox(fleet):
    sandbox = (await fleet.status())["nodes"][0]["sandbox"]
    if not sandbox["namespaces"] and not os.environ.get("ENVFLEET_TEST_SANDBOX"):
        pytest.skip(f"this machine allows no sandbox: {sandbox['reason']}")
    assert sandbox["namespaces"], sandbox


async def sh(rollout, command, **options):
    return (await rollout.call("sh", {"command": command}, **options)).text.strip()


async def python(rollout, code, **options):
    result = await rollout.call("python", {"code": code}, **options)
    assert not result.is_error, result.text
    return result.text if result.structured is None else result.structured


async def appears(rollout, path):
    async def exists():
        with contextlib.suppress(WorkspaceError):
            await rollout.read(path)
            return True

    await eventually(exists)


async def status_is(fleet, **wanted):
    async def matches():
        return wanted.items() <= (await fleet.status()).items()

    await eventually(matches)


def sleeper():
    """A command that lasts, and a function that says whether it is running."""
    seconds = f"1000.{uuid.uuid4().int % 10**12}"

    def running():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cmdline() == ["sleep", seconds]:
                    return True
        return False

    return f"sleep {seconds}", running


def boxes(rig):
    return [name for node in rig.folder.glob("n*/envfleet-work/boxes") for name in os.listdir(node)]


class Relay:
    """A TCP hop on loopback whose connections can be cut, and whose traffic is counted."""

    def __init__(self, url):
        self._port = int(url.rpartition(":")[2])
        self._writers = set()
        self.sent = 0
        self.muted = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self.muted = False
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers.add(far_writer)
            await asyncio.gather(self._pump(reader, far_writer, True), self._pump(far_reader, writer, False))
        writer.close()

    async def _pump(self, reader, writer, outbound):
        try:
            while data := await reader.read(2**16):
                self.sent += len(data) * outbound
                if outbound or not self.muted:
                    writer.write(data)
                    await writer.drain()
        finally:
            writer.close()
