"""Makes a box that has started into the one that a Harbor task expects."""

import asyncio
import os
import time

from envfleet.errors import RolloutLost, WorkspaceError
from envfleet.harbor_tasks.settings import Healthcheck
from envfleet.harbor_tasks.task import WantedBox
from envfleet.runtimes.box import Command
from envfleet.runtimes.image.box import ImageBox
from envfleet.shell import processes
from envfleet.system.threads import finish_in_thread

MAX_SETTLING = 10.0  # Seconds.
_QUIET_LOOKS, _LOOK_PAUSE = 5, 0.02
_AT_WORK = ([b"R"], [b"D"])  # The states of a thread that runs, or waits for a core or for the disk.
_LOG_FOLDERS = ("/logs/agent", "/logs/artifacts", "/logs/verifier")
_SHOWN = 1000  # Characters of a failed healthcheck's output.


async def put_files(box: ImageBox, wanted: WantedBox) -> None:
    """Make the folders under /logs, which every user may write to, and copy in the files of `environment`."""

    def put() -> None:
        for path in _LOG_FOLDERS:
            with box.files.open_folder(path, box.files.resolve(path), create=True) as folder:
                os.fchmod(folder, 0o777)
        if wanted.copied is not None:
            box.files.put_folder(box.workspace, str(wanted.copied))

    try:
        await finish_in_thread(put)
    except (WorkspaceError, OSError) as error:
        raise RolloutLost(f"The task's files could not be put in its box: {error}", reason="setup") from None


async def wait_until_settled(box: ImageBox) -> None:
    """Wait until what the image's ENTRYPOINT started has stopped working, as a server does once it listens.

    Docker takes long enough over a first command that tasks get away with having no healthcheck.
    """
    deadline, quiet = time.monotonic() + MAX_SETTLING, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline and (pids := box.pids()):
        threads = (thread for pid in pids for thread in processes.threads(pid))
        quiet = 0 if any(processes.stat(thread)[:1] in _AT_WORK for thread in threads) else quiet + 1
        await asyncio.sleep(_LOOK_PAUSE)


async def wait_until_healthy(box: ImageBox, check: Healthcheck) -> None:
    """Repeat the check until it passes. Failures count towards its `retries` only after its start period."""
    began, failures = time.monotonic(), 0
    while True:
        is_starting = time.monotonic() - began < check.start_period_sec
        ran = await box.execute(Command(check.command, user=box.image_user, timeout=check.timeout_sec))
        if ran.exit_code == 0:
            return
        if not is_starting and (failures := failures + 1) >= check.retries:
            ending = "ran out of time" if ran.timed_out else f"exited with {ran.exit_code}"
            printed = (ran.stdout + ran.stderr).strip()[-_SHOWN:]
            raise RolloutLost(f"The task's healthcheck never passed. It last {ending}. {printed}", reason="setup")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)
