"""Builds an environment's virtualenv and copy of its folder, once for each content and machine."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import signal
import sys
import time
import tomllib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import uv

from envfleet import folder as folders
from envfleet.errors import LaunchError, SpecError
from envfleet.runtimes.stdio import Tail
from envfleet.system.home import cache
from envfleet.textfile import read_text

STEP_TIMEOUT = 3600
KEPT_UNUSED = 30 * 86400
BASE_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
# What a server may import besides `envfleet.guest`. These use the standard library alone.
_SHARED_WITH_GUESTS = (
    "__init__",
    "bundling",
    "environment",
    "errors",
    "hosted_layout",
    "pending",
    "shell",
    "textfile",
    "version",
)
_LOCAL_REFERENCE = re.compile(r"(?m)^\s*(?:-[erc]|--(?:editable|requirement|constraint|find-links)|[./])|file:")
_in_use: dict[Path, int] = {}
# The step's whole process group is killed when our end of its input closes, even if we were killed outright.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & "$@" </dev/null 3<&-; code=$?; kill $!; exit $code'


@dataclass(frozen=True)
class Needs:
    """What a kind of environment wants where its folder does not say."""

    requirements: Sequence[str] = ()
    python: str | None = None
    why_python: str = ""


@dataclass(frozen=True)
class Build:
    """A built environment: the hash of its source, its own copy of the folder, and its virtualenv."""

    fingerprint: str
    folder: Path
    venv: Path


async def build(source: Path, needs: Needs, variables: dict[str, str]) -> Build:
    """Copy an environment's folder, install its packages and run its setup.sh, unless the cache has all that."""
    fingerprint = await asyncio.to_thread(folders.fingerprint, source)
    script, listed = source / "setup.sh", source / "requirements.txt"
    requirements = read_text(listed) if listed.is_file() else "\n".join(needs.requirements)
    scripted = script.is_file() and bool(re.search(r"(?m)^\s*[^#\s]", read_text(script)))
    project = not listed.is_file() and "project" in _pyproject(source)
    # Where only a list of packages matters, an edit to the code needs no new virtualenv.
    needs_own_venv = scripted or project or bool(_LOCAL_REFERENCE.search(requirements))

    async def make(place: Path) -> None:
        copy = place / "env"
        await asyncio.to_thread(folders.copy_shipped, source, copy)
        if needs_own_venv:
            await _make_venv(place / "venv", needs, seed=scripted)
            await _install(place / "venv", copy, None if project else requirements)
        if scripted:
            (copy / "setup.sh").write_text(read_text(script))
            await run("setup.sh", ["bash", "setup.sh"], copy, activated(place / "venv") | variables)

    place = await cached("env", [fingerprint, needs, BASE_PYTHON], make)
    venv = place / "venv" if needs_own_venv else await virtualenv(requirements, needs)
    await _compile(venv, place / "env")
    return Build(fingerprint, place / "env", venv)


async def virtualenv(requirements: str, needs: Needs) -> Path:
    """A cached virtualenv that holds these requirements."""

    async def make(place: Path) -> None:
        await _make_venv(place / "venv", needs, seed=False)
        await _install(place / "venv", place, requirements)

    return await cached("venv", [requirements, needs.python or BASE_PYTHON], make) / "venv"


async def guest_package(venv: Path | None) -> Path:
    """A folder that holds just the part of envfleet that runs beside the environment's code."""
    root = Path(__file__).parents[1]
    patterns = [pattern for name in (*_SHARED_WITH_GUESTS, "guest") for pattern in (f"{name}.py", f"{name}/**/*.py")]
    files = sorted(file for pattern in patterns for file in root.glob(pattern))
    contents = {file.relative_to(root): file.read_bytes() for file in files}

    async def make(place: Path) -> None:
        for name, content in contents.items():
            (place / "envfleet" / name).parent.mkdir(parents=True, exist_ok=True)
            (place / "envfleet" / name).write_bytes(content)

    place = await cached("guest", [contents], make)
    if venv is not None:
        await _compile(venv, place)
    return place


async def cached(kind: str, key: list[object], make: Callable[[Path], Awaitable[None]]) -> Path:
    """The cache's folder for this key, filled by `make` if need be. One agent makes it, and others wait."""
    place = cache() / f"{kind}-{hashlib.sha256(repr(key).encode(errors='replace')).hexdigest()[:20]}"
    done = place.with_suffix(".done")
    if not (done.exists() and place.is_dir()):
        with open(place.with_suffix(".lock"), "w") as lock:
            while not _locked(lock.fileno(), fcntl.LOCK_EX):
                await asyncio.sleep(0.1)
            if not (done.exists() and place.is_dir()):
                done.unlink(missing_ok=True)
                await asyncio.to_thread(_clear, place)
                await make(place)
                done.touch()
    if place not in _in_use:
        done.touch()
        _in_use[place] = os.open(done, os.O_RDONLY)
        _locked(_in_use[place], fcntl.LOCK_SH)
    return place


async def run(what: str, command: Sequence[str | Path], cwd: Path, env: dict[str, str], hint: str = "") -> None:
    """Run one step of a build. If it fails, raise `LaunchError` with the end of its output."""
    tail, log = Tail(), cache() / f"step-{os.urandom(8).hex()}.log"
    # A file, not a pipe: a service that the step leaves running may keep its output open.
    with open(log, "w+b") as output:
        log.unlink()
        step = await asyncio.create_subprocess_exec(
            *("sh", "-c", _WATCHED, "sh", *command),
            cwd=cwd,
            env=os.environ | env,
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            how = f"exited with code {await asyncio.wait_for(step.wait(), STEP_TIMEOUT)}"
        except TimeoutError:
            how = f"did not finish in {STEP_TIMEOUT}s"
        finally:
            if step.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(step.pid, signal.SIGKILL)
        if step.returncode != 0:
            output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
            tail.add(output.read())
            raise LaunchError(f"{what} {how}. The end of its log:\n{tail.text().strip()}", hint=hint, reason="build")


def activated(venv: Path) -> dict[str, str]:
    """The variables with which a command runs in this virtualenv."""
    path = f"{venv}/bin:{os.environ.get('PATH', os.defpath)}"
    return {"VIRTUAL_ENV": str(venv), "PATH": path, "UV_COMPILE_BYTECODE": "1", "UV_NO_PROGRESS": "1"}


def needed_by(venv: Path) -> set[Path]:
    """The virtualenv and its Python, by the real path and by the one that its link names."""
    link = venv / "bin" / "python"
    home, named = link.resolve().parent.parent, link.parent / link.readlink()
    return {venv, home, named.parent.parent if named.parent.parent.resolve() == home else named}


async def _make_venv(venv: Path, needs: Needs, seed: bool) -> None:
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    python = BASE_PYTHON if needs.python in (None, running) else needs.python
    command: list[str | Path] = [uv.find_uv_bin(), "venv", "-q", "--no-project", f"--python={python}", venv]
    hint = f"{needs.why_python} Install Python {needs.python} on this machine.".strip() if needs.python else ""
    await run("Making the virtualenv", [*command, "--seed"] if seed else command, venv.parent, {}, hint)
    if seed:  # Scripts written for benchmax call uv, and sudo even where they are root.
        (venv / "bin" / "uv").symlink_to(uv.find_uv_bin())
        if os.geteuid() == 0 and not shutil.which("sudo"):
            (venv / "bin" / "sudo").write_text('#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec env "$@"\n')
            (venv / "bin" / "sudo").chmod(0o755)


async def _install(venv: Path, folder: Path, requirements: str | None) -> None:
    """Install the requirements into a virtualenv, or the folder's pyproject.toml if they are None."""
    if requirements is None:
        wanted = ["--editable", "."] if "build-system" in _pyproject(folder) else ["-r", "pyproject.toml"]
    else:
        # envfleet is on no index, and its part that runs here is supplied.
        requirements = re.sub(r"(?im)^\s*envfleet\b(?![-_.]).*$", "", requirements)
        if not re.search(r"(?m)^\s*[^#\s]", requirements):
            return
        (folder / "requirements.txt").write_text(requirements)
        wanted = ["-r", "requirements.txt"]
    command = [uv.find_uv_bin(), "pip", "install", "--python", f"{venv}/bin/python", *wanted]
    await run("Installing the environment's requirements", command, folder, activated(venv))


async def _compile(venv: Path, folder: Path) -> None:
    """Servers cannot write bytecode here, and would each compile the code again."""
    python = (venv / "bin" / "python").resolve()
    mark = folder.parent / f"{folder.name}.{hashlib.sha256(bytes(python)).hexdigest()[:8]}.compiled"
    if not mark.exists():
        with contextlib.suppress(LaunchError):  # Files that do not compile may be data.
            await run("Compiling", [python, "-I", "-m", "compileall", "-qq", folder], folder, {})
        mark.touch()


def _pyproject(folder: Path) -> dict[str, object]:
    file = folder / "pyproject.toml"
    try:
        return tomllib.loads(read_text(file)) if file.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"{file}: {error}.") from None


def _locked(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _clear(place: Path) -> None:
    """Make `place` empty, and drop the builds that nobody has used for long."""
    stale = [place]
    for done in cache().glob("*.done"):
        with contextlib.suppress(OSError), open(done) as mark:
            if time.time() - done.stat().st_mtime > KEPT_UNUSED and _locked(mark.fileno(), fcntl.LOCK_EX):
                done.unlink()
                stale.append(done.with_suffix(""))
    for folder in stale:
        shutil.rmtree(folder, ignore_errors=True)
        for mark_file in cache().glob(f"{folder.name}.*.compiled"):
            mark_file.unlink(missing_ok=True)
    place.mkdir()
