"""A script that installs conda packages in a folder: `installer.py PARENT_PID FOLDER PLATFORM PACKAGE...`."""

import asyncio
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import rattler

_SET_PARENT_DEATH_SIGNAL = 1


async def install(folder: Path, platform: str, wanted: list[str]) -> None:
    """Install the latest build of each of these packages and no others, try the programs, and mark the folder."""
    downloads = folder / "downloads"
    client = rattler.Client([rattler.networking.RetryMiddleware()])
    gateway = rattler.Gateway(cache_dir=downloads / "index", client=client)
    channel = rattler.Channel(os.environ["ENVFLEET_CONDA_CHANNEL"])
    answers = await gateway.query([channel], [rattler.Subdir(platform)], wanted, recursive=False)
    records = []
    for package in wanted:
        builds = [record for answer in answers for record in answer if rattler.MatchSpec(package).matches(record)]
        if not builds:
            raise LookupError(f"it has no {package.partition('[')[0]} for {platform}")
        records.append(max(builds, key=lambda record: record.build_number))
    await rattler.install(records, folder, cache_dir=downloads / "packages", client=client, show_progress=False)
    shutil.rmtree(downloads)
    for program in ("crun", "buildah", "skopeo"):
        tried = subprocess.run([folder / "bin" / program, "--version"], capture_output=True, text=True)
        if tried.returncode:
            raise OSError(f"{program} does not run here: {tried.stderr}")
    for file in folder.rglob("*"):  # So that no power cut leaves the mark beside files that are empty.
        if file.is_file():
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
    (folder / "ready").touch()


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != int(sys.argv[1]):  # It died before that.
        os._exit(1)
    try:
        asyncio.run(install(Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # py-rattler's threads can crash an interpreter that is shutting down.
