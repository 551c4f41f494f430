"""An environment made ready on a node: built, described, and able to make servers."""

import asyncio
import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from envfleet.errors import LaunchError, RolloutLost, SpecError
from envfleet.runtimes import build, detect
from envfleet.runtimes.mcp import commands, config
from envfleet.runtimes.mcp.server import WorkdirServer
from envfleet.runtimes.rpc import Message
from envfleet.runtimes.server import GuestServer, Server
from envfleet.runtimes.stdio import Tail
from envfleet.runtimes.zygote import Program, Site, Zygote
from envfleet.spec import Spec
from envfleet.system.home import home

# What benchmax installs before setup.sh. Its fastmcp does not import beside a later pydantic.
BENCHMAX_PACKAGES = ("fastmcp~=2.12.0", "pydantic<2.14", "pyyaml", "psutil", "expt-logger")
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "SHELL", "TERM", "SSL_CERT_FILE", "SSL_CERT_DIR")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TRIALS = 3
_GUESTS = "envfleet.guest.kinds"


class Runtime:
    def __init__(self, spec: Spec, directory: Path) -> None:
        """`directory` is the node's own, and holds `boxes`."""
        self.spec, self._directory = spec, directory
        self.kind = self.fingerprint = ""
        self.sandbox: dict[str, Any] = {"namespaces": False, "network": True, "reason": "the spec says `sandbox: none`"}
        self.notes: list[str] = []
        self._tools: dict[str, Zygote] = {}
        self._guest: Zygote | None = None

    @property
    def zygotes(self) -> list[Zygote]:
        return [*self._tools.values(), *([self._guest] if self._guest else [])]

    async def prepare(self) -> None:
        spec, variables = self.spec, _variables(self.spec)
        entries, guest, needs = self._recognise(spec.env)
        await self._try_sandbox()
        built = await build.build(spec.env, needs, variables)
        self.fingerprint = built.fingerprint
        env = self._environment(built.venv) | variables
        package = await build.guest_package(built.venv)
        shown = {built.folder, package, *build.needed_by(built.venv)}
        programs = {
            entry.name: await commands.program_for(entry.placed(built.folder, variables), built, env, shown)
            for entry in entries
        }
        sandbox = self._sandbox_config(shown) if self.sandbox["namespaces"] else None
        self.site = Site(package, built.folder, self._directory / "boxes", sandbox, self.notes)
        self._tools = {name: self._zygote(program) for name, program in programs.items()}
        if guest:
            how = {"guest": guest, "shared": spec.rollouts_per_server > 1, "cwd": str(built.folder) if entries else ""}
            name = "reward_fn.py" if entries else "The environment"
            self._guest = self._zygote(Program(name, [f"{built.venv}/bin/python"], env, how))
        await asyncio.gather(*(zygote.ready() for zygote in self.zygotes))

    def server(self, box: str) -> Server:
        if self._tools or self._guest is None:
            return WorkdirServer(self.site, box, self._tools, self._guest)
        return GuestServer(self.site, box, self._guest)

    async def describe(self, first: Server) -> Message:
        """From a first server, which also shows the zygotes what to preload."""
        described = await first.describe()
        schemas = described.pop("schemas", [])
        for zygote in self.zygotes:
            await zygote.learn(schemas)
        settings = self.spec.model_dump(include={"name", "lease_timeout", "call_timeout", "recovery"})
        return described | settings | {"kind": self.kind, "system_prompt": described.get("system_prompt") or ""}

    async def close(self) -> None:
        await asyncio.gather(*(zygote.close() for zygote in self.zygotes))

    def _recognise(self, folder: Path) -> tuple[list[config.Entry], str, build.Needs]:
        """The MCP servers, the guest module that runs the Python side, and the packages to assume."""
        if not folder.is_dir():
            raise SpecError(f"The environment folder {folder} does not exist.", hint="Check `env` in the spec.")
        if config_file := config.find(folder):
            self.kind = "mcp"
            guest = f"{_GUESTS}.reward_functions" if (folder / "reward_fn.py").is_file() else ""
            return (
                config.read(config_file),
                guest,
                build.Needs(BENCHMAX_PACKAGES if (folder / "setup.sh").exists() else ()),
            )
        if found := detect.detect(folder):
            self.kind = found.kind
            return [], found.module, build.Needs(tuple(found.requirements), found.python, found.why_python)
        if not (folder / "environment.py").is_file():
            raise SpecError(
                f"{folder} holds no environment.",
                hint="It needs environment.py, or mcp_config.yaml and reward_fn.py. `envfleet init` writes one.",
            )
        self.kind = "class"
        return [], f"{_GUESTS}.classes", build.Needs()

    def _environment(self, venv: Path) -> dict[str, str]:
        """Only what programs need: the launcher's own variables may hold credentials."""
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"VIRTUAL_ENV": str(venv)}
        if self.sandbox["namespaces"]:
            return env | {"PATH": f"{venv}/bin:{_SYSTEM_PATH}", "HOME": "/tmp"}
        return env | {"PATH": build.activated(venv)["PATH"], "HOME": str(Path.home())}

    def _zygote(self, program: Program) -> Zygote:
        if "exec" not in program.how:
            key = repr((program.python, program.how, self.spec.envs, self.site.package)).encode(errors="replace")
            program.imports = self.site.folder.parent / f"imports-{hashlib.sha256(key).hexdigest()[:16]}.json"
        return Zygote(program, self.site)

    def _sandbox_config(self, shown: set[Path]) -> dict[str, Any]:
        if missing := [path for path in self.spec.readable if not path.exists()]:
            raise SpecError(f"`readable` names {missing[0]}, which is not on this machine.")
        hidden = {Path.home(), home(), self._directory} - {Path("/")}
        (self._directory / "stage").mkdir(exist_ok=True)
        return {
            "readable": sorted(str(path.absolute()) for path in {*shown, *self.spec.readable}),
            "hidden": sorted(str(path.resolve()) for path in hidden),
            "stage": str(self._directory / "stage"),
            "boxes": str(self._directory / "boxes"),
            "network": self.spec.network,
            "processes": self.spec.limits.processes * self.spec.rollouts_per_server,
        }

    async def _try_sandbox(self) -> None:
        if self.spec.sandbox != "none":
            reason = await self._sandbox_trouble() if sys.platform == "linux" else "namespaces need Linux"
            self.sandbox = {"namespaces": not reason, "network": self.spec.network or bool(reason), "reason": reason}
            if reason and self.spec.sandbox == "required":
                raise LaunchError(
                    f"The spec requires a sandbox, and this machine allows none: {reason}.",
                    hint="Run as root, allow user namespaces, or set `sandbox: auto`.",
                    reason="sandbox",
                )
        if not self.spec.network and self.sandbox["network"]:
            self.notes.append("`network: false` is not in force, since there is no sandbox.")

    async def _sandbox_trouble(self) -> str:
        package, boxes = await build.guest_package(None), self._directory / "boxes"
        for name in ("workspace", "tmp"):
            (boxes / "trial" / name).mkdir(parents=True, exist_ok=True)
        site = Site(package, package, boxes, self._sandbox_config({package, Path(build.BASE_PYTHON).parent.parent}))
        try:
            for _ in range(_TRIALS):
                zygote = Zygote(Program("a trial", [build.BASE_PYTHON, "-S"], {}, {"exec": ["true"], "env": {}}), site)
                try:
                    process = await zygote.spawn("trial", Tail())
                    await asyncio.wait([process.gone])
                except LaunchError as refusal:
                    return refusal.message
                except RolloutLost as error:
                    if "Traceback" in error.message:
                        return error.message.rpartition("\n")[2]
                    continue
                finally:
                    await zygote.close()
                # A trial that was merely killed says nothing of what the machine allows.
                if process.code is not None and process.code >= 0:
                    return process.tail.text().strip().rpartition("\n")[2] or str(process.death) if process.code else ""
        finally:
            shutil.rmtree(boxes / "trial", ignore_errors=True)
        raise LaunchError(f"A trial of the sandbox was killed {_TRIALS} times.", hint="Is the machine out of memory?")


def _variables(spec: Spec) -> dict[str, str]:
    if missing := [name for name in spec.secrets if name not in os.environ]:
        raise SpecError(f"The secret {missing[0]} is not set.", hint="Export it where the fleet is launched.")
    return spec.envs | {name: os.environ[name] for name in spec.secrets}
