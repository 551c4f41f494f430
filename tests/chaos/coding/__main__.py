"""Play coding episodes while nodes die, and print a report as JSON. Needs what `chaos.run` and image boxes need.

From tests/: python -m chaos.coding --episodes 1000 --seed 1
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

import aiohttp

import conftest  # noqa: F401  It names the cache that has crun.
from chaos.coding import programs
from chaos.coding.journal import Journal
from chaos.coding.stores import Stores
from chaos.coding.storm import Storm
from chaos.coding.trainer import Trainer
from chaos.coding.verdict import FAILURES, shortfalls
from chaos.deployment import Deployment
from chaos.leaks import LeakCheck
from chaos.network import PORT, Network
from chaos.processes import owning_descendants
from chaos.run import play
from chaos.tally import Tally
from envfleet import auth
from images import bases

IN_FLIGHT = 8
UNDISTURBED_IN_FLIGHT = 4


def http_session(deployment):
    """With a new connection for each request, so that none is sent to a balancer that has already died."""
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{PORT}",
        headers={"Authorization": f"Bearer {auth.mint(deployment.cloud.secret, 'trainer', 86400)}"},
        connector=aiohttp.TCPConnector(force_close=True),
        timeout=aiohttp.ClientTimeout(),
    )


async def play_undisturbed(trainer, episodes):
    numbers = iter(trainer.undisturbed_numbers(episodes))

    async def player():
        for number in numbers:
            await trainer.play_undisturbed(number)

    await asyncio.gather(*(player() for _ in range(UNDISTURBED_IN_FLIGHT)))


async def chaos(deployment, image, options):
    journal, tally = Journal(deployment.network.home.address), Tally(FAILURES)
    async with deployment.cloud.serving(), journal.serving():
        await deployment.start()
        leaks, stores = LeakCheck(deployment), Stores(deployment.folder)
        await leaks.measure_healthy_fleet()
        started = time.monotonic()
        async with http_session(deployment) as session, stores.watching():
            trainer = Trainer(deployment, session, image, journal, tally, options.seed)
            await play_undisturbed(trainer, options.episodes)
            storm = Storm(deployment, trainer, journal, tally, options.seed, options.every)
            await play(trainer, storm, options.episodes, options.every, IN_FLIGHT)
        seconds = round(time.monotonic() - started)
        leaked = await leaks.after_faults() | await stores.after_episodes()
        await deployment.stop()
        leaked |= await leaks.after_down()
    return {
        "episodes": options.episodes,
        "seed": options.seed,
        "recovery": options.recovery,
        "seconds": seconds,
        **storm.report(),
        "nodes_launched": deployment.cloud.launched,
        **trainer.report(),
        **journal.audit(),
        **leaked,
        "logged_tracebacks": deployment.logged_tracebacks(),
        **tally.report(),
    }


def run(scratch, options):
    layers, settings = bases.python(), programs.for_forked_boxes()  # These may download, so `Network` comes later.
    os.environ["ENVFLEET_CACHE"] = str(bases.new_cache(scratch / "cache"))
    folder = (options.logs or scratch).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["ENVFLEET_HOME"] = str(folder / "home")
    network = Network()
    with bases.Registry(scratch / "registry", network.home.address) as registry:
        image = registry.push("python", *layers, config=programs.IMAGE_CONFIG)
        settings |= {"env": str(programs.ENVIRONMENT), "recovery": options.recovery}
        settings |= {"sandbox": "required", "images": {"insecure": [registry.address]}}
        return asyncio.run(chaos(Deployment(network, folder, settings, helpers=[registry.pid]), image, options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=10, help="episodes from one fault to the next")
    parser.add_argument("--recovery", choices=["snapshot", "replay", "none"], default="snapshot")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the servers' logs")
    options = parser.parse_args()
    # The controller outlives whoever started it, so SIGTERM too must lead to the clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    with tempfile.TemporaryDirectory() as scratch, owning_descendants():
        report = run(Path(scratch), options)
    report["shortfalls"] = shortfalls(report)
    print(json.dumps(report, indent=1))
    return 1 if report["shortfalls"] else 0


sys.exit(main())
