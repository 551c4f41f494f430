"""Play tasks on a fleet while breaking it, and print a report as JSON. Needs Linux, root, iproute2 and nftables.

From tests/: python -m chaos.run --rollouts 10000 --seed 1
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos.deployment import Deployment
from chaos.faults import LONG_SECONDS
from chaos.journal import Journal
from chaos.leaks import LeakCheck
from chaos.network import Network
from chaos.processes import owning_descendants
from chaos.storm import Storm
from chaos.tally import FAILURES, Tally
from chaos.trainer import Trainer

IN_FLIGHT = 24
MUST_BE_ZERO = (
    *FAILURES,
    "calls_applied_twice",
    "calls_never_run",
    "leaked_slots",
    "leaked_processes",
    "leaked_workspaces",
    "processes_after_down",
)


async def play(trainer, storm, tasks, every, in_flight):
    """One fault for each batch of tasks, so that a slow machine sees as many. It strikes in the batch's middle."""
    room = asyncio.Semaphore(in_flight)
    async with asyncio.TaskGroup() as running:

        async def start(numbers):
            for number in numbers:
                await room.acquire()
                running.create_task(trainer.play(number)).add_done_callback(lambda _: room.release())

        for first in range(0, tasks, every):
            batch = range(first, min(first + every, tasks))
            fault, strike = await storm.reserve()
            await start(batch[: len(batch) // 2])
            await asyncio.sleep(0.1)  # The fleet may have gone idle while the fault waited for room.
            running.create_task(storm.run(fault, strike))
            await start(batch[len(batch) // 2 :])


async def chaos(network, folder, options):
    pipe = folder / "outside" / "journal"
    pipe.parent.mkdir(parents=True)
    journal, tally = Journal(pipe), Tally()
    settings = {"recovery": options.recovery, "sandbox": options.sandbox}
    settings |= {"readable": [str(pipe.parent)], "envs": {"JOURNAL": str(pipe)}}
    deployment = Deployment(network, folder, settings)
    async with deployment.cloud.serving():
        await deployment.start()
        leaks = LeakCheck(deployment)
        await leaks.measure_healthy_fleet()
        nodes = (await deployment.first.fleet.status())["nodes"]
        trainer = Trainer(deployment.balancers, tally, options.seed)
        storm = Storm(deployment, tally, options.seed, options.longest)
        started = time.monotonic()
        await play(trainer, storm, options.rollouts, options.every, IN_FLIGHT)
        seconds = round(time.monotonic() - started)
        leaked = await leaks.after_faults()
        await deployment.stop()
        leaked |= await leaks.after_down()
    return {
        "rollouts": options.rollouts,
        "seed": options.seed,
        "seconds": seconds,
        "sandboxed": all(node["sandbox"]["namespaces"] for node in nodes),
        **storm.report(),
        "nodes_launched": deployment.cloud.launched,
        "nodes_found_dead": deployment.cloud.found_dead,
        **trainer.report(),
        **journal.audit(trainer.undisturbed),
        **leaked,
        "logged_tracebacks": deployment.logged_tracebacks(),
        **tally.report(),
    }


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000, help="tasks to finish")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=60, help="tasks from one fault to the next")
    parser.add_argument("--longest", type=float, default=35, help="seconds that a freeze or partition may last")
    parser.add_argument("--recovery", choices=["replay", "none"], default="replay")
    parser.add_argument("--sandbox", choices=["auto", "none"], default="auto")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the servers' logs")
    options = parser.parse_args()
    if options.longest < LONG_SECONDS:
        parser.error(f"--longest must be at least {LONG_SECONDS}")
    return options


def main():
    options = parse_options()
    # The controller outlives whoever started it, so SIGTERM too must lead to the clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    with tempfile.TemporaryDirectory() as scratch, owning_descendants():
        os.environ.setdefault("ENVFLEET_CACHE", str(Path(scratch, "cache")))
        folder = (options.logs or Path(scratch)).resolve()
        report = asyncio.run(chaos(Network(), folder, options))
    print(json.dumps(report, indent=1))
    passed = report["finished"] == options.rollouts and not any(report[name] for name in MUST_BE_ZERO)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
