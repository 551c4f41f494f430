"""A first store, which only pulls images of one layer."""

import asyncio
import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from envfleet.errors import RolloutLost
from envfleet.images.image import BuildLimits, Image, ImageSource
from envfleet.images.programs import programs
from envfleet.spec import Images


class ImageStore:
    """A node's images."""

    def __init__(self, directory: Path, changed: Callable[[], None]) -> None:
        self._directory, self._lock = directory, asyncio.Lock()
        self._images: dict[str, Image] = {}

    def configure(self, images: Images) -> None:
        """Take the spec's settings."""

    async def get(self, source: ImageSource, limits: BuildLimits) -> Image:
        """An image."""
        async with self._lock:
            if source.key not in self._images:
                self._images[source.key] = await asyncio.to_thread(self._pull, (await programs()).skopeo, source.key)
        return self._images[source.key]

    async def close(self) -> None:
        """Stop."""

    def _pull(self, skopeo: Path, key: str) -> Image:
        (top := self._directory / os.urandom(4).hex()).joinpath("l").mkdir(parents=True)
        copy = ["--insecure-policy", "copy", "--src-tls-verify=false", f"docker://{key}", f"dir:{top}/d"]
        if (ran := subprocess.run([skopeo, *copy], capture_output=True, text=True)).returncode:
            raise RolloutLost(ran.stderr, reason="image")
        manifest = json.loads((top / "d/manifest.json").read_text())
        subprocess.run(["tar", "xpf", top / "d" / manifest["layers"][0]["digest"][7:], "-C", top / "l"], check=True)
        config = json.loads((top / "d" / manifest["config"]["digest"][7:]).read_text()).get("config", {})
        env = dict(each.split("=", 1) for each in config.get("Env", []))
        user, folder, entrypoint = config.get("User", ""), config.get("WorkingDir", ""), config.get("Entrypoint", [])
        return Image(key, top, ("l",), user, folder, env, tuple(entrypoint), lambda: None)
