"""The programs that pull, build and run images. They are fetched from conda-forge, once for a machine."""

import asyncio
import contextlib
import hashlib
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from envfleet.errors import FleetError
from envfleet.images import locks
from envfleet.system import home, tree

FETCH_TIMEOUT = 900
CHANNEL_VARIABLE = "ENVFLEET_CONDA_CHANNEL"
_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# Each package's version, and the SHA-256 of its file for linux-64. The programs' packages ask for more than these, such
# as runc and CNI's plugins, which we never run. buildah's does not ask for netavark or SQLite, which it needs.
_PACKAGES = {
    "crun": ("1.27", "d0607713c9ad325346115ec404d0b909941ff6f2c484d7820888b0f82e102708"),
    "buildah": ("1.43.0", "30708df5ca0a5242d4a582788cfcf8bac44eed29f876f197a8b4b1f3b5a08e8d"),
    "skopeo": ("1.22.0", "079299f62c0c50e41aba7a8101e300423a5c8be10f80bbed03f447e6d681d69a"),
    "netavark": ("1.17.2", "240b8d4c252adb6043b24cb5f2651bb3648f3b73647b6f42ffd8fc229c862e5e"),
    "containers-common": ("0.64.2", "f6f9ae5d200af38c5311a5e45d53b7561ca1ce6f98245ca4d57f56c75a697050"),
    "gpgme": ("1.18.0", "2a2ccb61730692beb003656c703a6f7e07ba33dbcd01a4ca83de91428204ff9d"),
    "libassuan": ("2.5.7", "f50d88411703c8aed13c116eebeb459b9966044cf1c6977f87af8fc401695296"),
    "libcap": ("2.77", "37c41b1024d0c75da76822e3c079aabaf121618a32fe05e53a897b35a88008fc"),
    "libgcc": ("16.2.0", "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea"),
    "libgpg-error": ("1.61", "b69606451dfce168990dd40324e52daf981472511788d412ce78664760d3889f"),
    "libseccomp": ("2.6.0", "5702c323cc6e1b9327f4f2aad32269301a4189944cdc847ee3ac9d6f96694d24"),
    "libsqlite": ("3.53.4", "3d1d47d465a3e7ac37c9c37802313a4a33ea91057bb7b87b9ec31e309f7dc163"),
    "libzlib": ("1.3.2", "eb8a0db0aa570124f7d2a93d7c7f596e3390df5e047818d873baad32985fc736"),
    "yajl": ("2.1.0", "bc3d74b72d3baddb50aacd1a9767fa17b89ac188bf9a978f818f557e795e28ed"),
}


@dataclass(frozen=True)
class Programs:
    """Where the programs are. `helpers` is the folder of those that buildah starts."""

    crun: Path
    buildah: Path
    skopeo: Path
    seccomp_profile: Path
    seccomp_library: Path
    helpers: Path


async def programs(progress: Callable[[str], object] = lambda line: None) -> Programs:
    """The programs, which are fetched if this machine lacks them. `progress` is told if so. Raises FleetError."""
    conda_platform = _PLATFORMS.get(platform.machine()) if sys.platform == "linux" else None
    if conda_platform is None:
        raise FleetError(
            f"Images cannot run on {platform.system()} {platform.machine()}.", hint="Use Linux on x86-64 or 64-bit Arm."
        )
    wanted = [
        f"{name}=={version}" + (f"[sha256={digest}]" if conda_platform == "linux-64" else "")
        for name, (version, digest) in _PACKAGES.items()
    ]
    try:
        folder = home.cache() / "programs" / hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]
        if not (folder / "ready").exists():
            progress("fetching crun, buildah and skopeo")
            folder.parent.mkdir(exist_ok=True)
            async with locks.locked(folder.with_suffix(".lock")) as lock:
                if not (folder / "ready").exists():
                    await _fetch(folder, conda_platform, wanted, lock)
    except OSError as error:
        raise _not_fetched(str(error)) from None
    return Programs(
        crun=folder / "bin" / "crun",
        buildah=folder / "bin" / "buildah",
        skopeo=folder / "bin" / "skopeo",
        seccomp_profile=folder / "share" / "containers" / "seccomp.json",
        seccomp_library=folder / "lib" / "libseccomp.so.2",
        helpers=folder / "lib" / "podman",
    )


async def _fetch(folder: Path, conda_platform: str, wanted: list[str], lock: int) -> None:
    """Install in another process, which can be killed, and which keeps py-rattler out of an agent's memory."""
    await asyncio.to_thread(tree.remove, str(folder))
    channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
    installer = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", str(Path(__file__).with_name("installer.py")), str(os.getpid())),
        *(str(folder), conda_platform, *wanted),
        env={**os.environ, CHANNEL_VARIABLE: channel},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        pass_fds=[lock],  # If we are killed, nobody else begins until it has ended.
    )
    try:
        _, complaint = await asyncio.wait_for(installer.communicate(), FETCH_TIMEOUT)
    except TimeoutError:
        raise _not_fetched(f"it took over {FETCH_TIMEOUT}s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            installer.kill()
        await installer.wait()
    if installer.returncode:
        raise _not_fetched(complaint.decode(errors="replace").strip()[-1000:])


def _not_fetched(cause: str) -> FleetError:
    return FleetError(
        f"crun, buildah and skopeo, which images need, could not be fetched from conda-forge: {cause.rstrip('.')}.",
        hint=f"Check this machine's network, HTTPS_PROXY and SSL_CERT_FILE, or set {CHANNEL_VARIABLE} to a mirror.",
    )
