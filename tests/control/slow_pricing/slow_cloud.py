"""The fake cloud, with prices that come only once a file named `priced` lies beside the folder `machines`."""

import asyncio
from pathlib import Path

from fake_cloud import Cloud


class SlowCloud(Cloud):
    async def offers(self):
        folder = Path(self.spec.resources["machines"]).parent
        (folder / "pricing").touch()
        while not (folder / "priced").exists():
            await asyncio.sleep(0.02)
        return await super().offers()
