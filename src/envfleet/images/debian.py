"""Makes a Debian base image from Debian's own packages, for a machine that reaches those and no registry.

The node's apt fetches the packages and checks their signatures. Their scripts run only in the build, which is confined.
"""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from envfleet.images.jobs import failure
from envfleet.system.threads import finish_in_thread

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
STEP_TIMEOUT = 600
# What Docker's own debian image holds. The last says that /bin and the like are links into /usr.
_PACKAGES = ("?priority(required)", "apt", "usr-is-merged")
_IN_USR = ("bin", "sbin", "lib", "lib64")
_DOCKERFILE = """\
FROM scratch
ADD root.tar /
COPY sources.list /etc/apt/sources.list
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN --mount=type=bind,source=packages,target=/packages \\
    export DEBIAN_FRONTEND=noninteractive \\
    && printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \\
    && printf 'force-unsafe-io\\n' > /etc/dpkg/dpkg.cfg.d/slim \\
    && printf 'path-exclude /usr/share/%s/*\\n' doc info locale man >> /etc/dpkg/dpkg.cfg.d/slim \\
    && printf 'Acquire::Languages "none";\\n' > /etc/apt/apt.conf.d/slim \\
    && touch /var/lib/dpkg/status && ln -s mawk /usr/bin/awk \\
    && dpkg --force-depends --install /packages/base-passwd_* 2>/dev/null \\
    && dpkg --force-depends --unpack /packages/*.deb 2>/dev/null \\
    && rm /usr/bin/awk && dpkg --force-depends --configure mawk 2>/dev/null \\
    && dpkg --configure --pending
CMD ["bash"]
"""
_LEFT_OUT = re.compile(r"usr/share/(?:doc|info|locale|man)/")


def can_be_made() -> bool:
    """Whether this node has apt, and the keys by which to check Debian's packages."""
    return KEYRING.is_file() and all(map(shutil.which, ("apt-get", "dpkg-deb", "setpriv")))


async def write_build_folder(source: str, folder: Path) -> None:
    """Make a folder that builds the base of an apt source, such as `deb URL bookworm main`. Raises RolloutLost."""
    await _download(source, folder / "apt", folder / "packages")
    await finish_in_thread(_complete, source, folder)


def _complete(source: str, folder: Path) -> None:
    shutil.rmtree(folder / "apt")
    with tarfile.open(folder / "root.tar", "w") as root:
        for name in _IN_USR:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            root.addfile(link)
        for package in sorted((folder / "packages").glob("*.deb")):
            _add_files(package, root)
    (folder / "sources.list").write_text(f"{source}\n")
    (folder / "Dockerfile").write_text(_DOCKERFILE)


async def _download(source: str, state: Path, packages: Path) -> None:
    """apt gets a root of its own, so that it reads none of the node's settings and changes none of its lists."""
    for name in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists/partial", "var/cache/apt"):
        (state / name).mkdir(parents=True)
    (packages / "partial").mkdir(parents=True)
    (state / "status").touch()
    (state / "etc/apt/sources.list").write_text(source.replace("deb ", f"deb [signed-by={KEYRING}] ", 1) + "\n")
    (state / "config").write_text(f'Dir "{state}";\n')
    settings = {
        "Dir::State::status": state / "status",
        "Dir::Cache::archives": packages,
        "APT::Sandbox::User": "root",  # Its own user cannot enter the node's folder.
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    apt = ["setpriv", "--pdeathsig=KILL"]  # So that it dies with the agent.
    apt += ["apt-get", "--quiet", "--yes", *(f"--option={name}={value}" for name, value in settings.items())]
    for step in (["update", "--error-on=any"], ["install", "--download-only", "--no-install-recommends", *_PACKAGES]):
        if complaint := await _run([*apt, *step], os.environ | {"APT_CONFIG": str(state / "config")}):
            raise failure(
                f"No image could be made from `{source}`: {complaint}", "Check that line of `images.mirrors`."
            )


async def _run(command: list[str], variables: dict[str, str]) -> str:
    """Returns why it failed, or ""."""
    process = await asyncio.create_subprocess_exec(
        *command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    try:
        _, complaint = await asyncio.wait_for(process.communicate(), STEP_TIMEOUT)
    except TimeoutError:
        return f"apt-get took over {STEP_TIMEOUT}s."
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    return f"apt-get failed:\n{complaint.decode(errors='replace').strip()[-1000:]}" if process.returncode else ""


def _add_files(package: Path, root: tarfile.TarFile) -> None:
    """Add a package's files, so that the build has a dpkg and a shell with which to install them properly."""
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as unpacking,
        tarfile.open(fileobj=unpacking.stdout, mode="r|") as files,
    ):
        for member in files:
            member.name = _merged(member.name)
            if member.islnk():
                member.linkname = _merged(member.linkname)
            if member.name != "." and not _LEFT_OUT.match(member.name):
                root.addfile(member, files.extractfile(member) if member.isfile() else None)


def _merged(name: str) -> str:
    name = os.path.normpath(name)
    return f"usr/{name}" if name.partition("/")[0] in _IN_USR else name
