"""Photograph the dashboard under a scripted load, at a made-up price.

From tests/: python -m observe.screenshot ../docs/dashboard.png
"""

import asyncio
import base64
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from envfleet import FleetError
from observe.browser import open_page
from observe.notes import report_cost
from rig import Rig

SECONDS = 110


async def play(fleet, chance, delay):
    await asyncio.sleep(delay)
    while True:
        with contextlib.suppress(FleetError):
            async with fleet.rollout() as rollout:
                await rollout.call("write", {"path": "notes.txt", "content": "total: 42\n"})
                await rollout.call("bash", {"command": f"sleep {chance.expovariate(3):.2f}; cat notes.txt"})
                await asyncio.sleep(chance.uniform(3, 9))
                await rollout.call("read", {"path": chance.choice(["notes.txt"] * 9 + ["note.txt"])})
                broken = chance.random() < 0.006
                await rollout.reward(
                    *(("no sheet named Totals", "raise") if broken else ("match", chance.randint(0, 1)))
                )


@contextlib.asynccontextmanager
async def scene(folder):
    with Rig(folder, Path(__file__).with_name("noisy"), nodes=6, servers_per_node=8, name="demo") as rig:
        async with rig.connect() as fleet, open_page(folder / "profile") as page:
            await report_cost(fleet)
            size = {"width": 1400, "height": 890, "deviceScaleFactor": 1, "mobile": False}
            await page.send("Emulation.setDeviceMetricsOverride", **size)
            await page.send("Page.navigate", url=f"{rig.url}/dashboard/#token={rig.token('viewer')}")
            players = [asyncio.create_task(play(fleet, random.Random(number), number)) for number in range(64)]
            started = time.monotonic()
            while (elapsed := time.monotonic() - started) < SECONDS:
                await report_cost(fleet, spent_usd=elapsed * 9 / 3600, hourly_usd=9, budget_usd=1)
                if elapsed > SECONDS - 14:
                    rig.nodes[2].send_signal(signal.SIGSTOP)
                await asyncio.sleep(2)
            yield page
            rig.nodes[2].send_signal(signal.SIGCONT)
            for player in players:
                player.cancel()
            await asyncio.wait(players)


async def photograph(page, file):
    Path(file).write_bytes(base64.b64decode((await page.send("Page.captureScreenshot"))["data"]))


async def main(file):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        async with scene(Path(folder)) as page:
            await photograph(page, file)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
