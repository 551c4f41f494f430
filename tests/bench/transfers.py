"""A folder's transfers, on a launched fleet with default settings. It prints its figures as JSON."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench import meter
from bench.ours import launched

FILES, FILE_SIZE = 10_000, 4096


async def seconds(work):
    os.sync()
    await meter.settle()
    started = time.perf_counter()
    await work()
    return time.perf_counter() - started


async def tar_to_tar(source, target):
    target.mkdir()
    subprocess.run(["sh", "-c", 'tar -C "$0" -cf - . | tar -C "$1" -xf -', source, target], check=True)


async def folder(rounds="5"):
    """Median seconds to copy 10,000 files of 4 KB, by `tar | tar` and by each kind of transfer, and their ratios."""
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        for number in range(FILES):
            (source / str(number // 100)).mkdir(parents=True, exist_ok=True)
            (source / str(number // 100) / str(number)).write_bytes(os.urandom(FILE_SIZE))
        async with launched("counter", servers_per_node=1) as fleet, fleet.rollout() as rollout:
            for number in range(int(rounds)):
                (source / f"new{number}").touch()
                run = {"tar": await seconds(partial(tar_to_tar, source, Path(scratch, f"tar{number}")))}
                run["new"] = await seconds(partial(rollout.upload, source, f"new{number}"))
                run["cached"] = await seconds(partial(rollout.upload, source, f"cached{number}"))
                (source / "0" / "0").write_bytes(os.urandom(FILE_SIZE))  # Only a hash can tell this from the last.
                run["edited"] = await seconds(partial(rollout.upload, source, f"edited{number}"))
                run["download"] = await seconds(partial(rollout.download, f"new{number}", f"{scratch}/back{number}"))
                runs.append(run)
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return {"seconds": medians, "times tar": {name: medians[name] / medians["tar"] for name in list(medians)[1:]}}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(folder(*sys.argv[1:]))))
