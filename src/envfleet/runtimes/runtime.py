"""An environment made ready on a node: built, described, and able to make servers."""

import asyncio
import hashlib
import os
import shutil
import sys
from pathlib import Path

from envfleet.errors import LaunchError, RolloutLost, SpecError
from envfleet.guest import contract
from envfleet.runtimes import build, detect
from envfleet.runtimes.fork_server import ForkServer, Program, Site
from envfleet.runtimes.mcp import commands, config
from envfleet.runtimes.mcp.server import McpFolderServer
from envfleet.runtimes.server import GuestServer, Server, checked
from envfleet.runtimes.stdio import Tail
from envfleet.spec import Spec
from envfleet.system.home import home
from envfleet.wire.messages import Description
from envfleet.wire.status import SandboxStatus
from envfleet.wire.values import printable_all

# What benchmax installs before setup.sh. Its fastmcp does not import beside a later pydantic.
BENCHMAX_PACKAGES = ("fastmcp~=2.12.0", "pydantic<2.14", "pyyaml", "psutil", "expt-logger")
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "SHELL", "TERM", "SSL_CERT_FILE", "SSL_CERT_DIR")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TRIALS = 3


class Runtime:
    """One version of an environment on one node: its build, its sandbox and the fork servers that make its servers."""

    def __init__(self, spec: Spec, directory: Path) -> None:
        """`directory` is the node's own, and holds `boxes`."""
        self.spec, self._directory = spec, directory
        self.fingerprint = ""
        self.sandbox = SandboxStatus(namespaces=False, network=True, reason="the spec says `sandbox: none`")
        self.notes: list[str] = []
        self._tools: dict[str, ForkServer] = {}
        self._guest: ForkServer | None = None

    @property
    def fork_servers(self) -> list[ForkServer]:
        """One for each MCP server, and one for the environment's Python code."""
        return [*self._tools.values(), *([self._guest] if self._guest else [])]

    async def prepare(self) -> None:
        """Recognise and build the environment, and start its fork servers. Raises with the cause if that fails."""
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
        sandbox = self._sandbox_config(shown) if self.sandbox.namespaces else None
        self.site = Site(package, built.folder, self._directory / "boxes", sandbox, self.notes)
        self._tools = {name: self._fork_server(program) for name, program in programs.items()}
        if guest:
            cwd = str(built.folder) if entries else ""
            entrypoint = contract.GuestProgram(kind="guest", module=guest, shared=spec.rollouts_per_server > 1, cwd=cwd)
            name = "reward_fn.py" if entries else "The environment"
            self._guest = self._fork_server(Program(name, [f"{built.venv}/bin/python"], env, entrypoint))
        await asyncio.gather(*(fork_server.ready() for fork_server in self.fork_servers))

    def server(self, folder_name: str) -> Server:
        """A new server, not yet started, in this folder under `boxes`."""
        if self._tools or self._guest is None:
            return McpFolderServer(self.site, folder_name, self._tools, self._guest)
        return GuestServer(self.site, folder_name, self._guest)

    async def describe(self, first: Server) -> Description:
        """Ask a first server for the environment's tools. It also shows the fork servers what to preload."""
        described = printable_all(await first.describe())
        for fork_server in self.fork_servers:
            await fork_server.learn(described.get("schemas", []))
        tools = [tool | {"description": str(tool.get("description") or "")} for tool in described["tools"]]
        ours = {"name": self.spec.name, "lease_timeout": self.spec.lease_timeout, "tools": tools}
        return checked(described | ours | {"system_prompt": str(described.get("system_prompt") or "")}, Description)

    async def close(self) -> None:
        """End the fork servers, and so every server."""
        await asyncio.gather(*(fork_server.close() for fork_server in self.fork_servers))

    def _recognise(self, folder: Path) -> tuple[list[config.Entry], str, build.Needs]:
        """The MCP servers, the guest module that runs the Python side, and the packages to assume."""
        if not folder.is_dir():
            raise SpecError(f"The environment folder {folder} does not exist.", hint="Check `env` in the spec.")
        if config_file := config.find(folder):
            guest = f"{contract.KINDS_PACKAGE}.reward_functions" if (folder / "reward_fn.py").is_file() else ""
            return (
                config.read(config_file),
                guest,
                build.Needs(BENCHMAX_PACKAGES if (folder / "setup.sh").exists() else ()),
            )
        if found := detect.detect(folder):
            return [], found.module, build.Needs(tuple(found.requirements), found.python, found.why_python)
        if not (folder / "environment.py").is_file():
            raise SpecError(
                f"{folder} holds no environment.",
                hint="It needs environment.py, or mcp_config.yaml and reward_fn.py. `envfleet init` writes one.",
            )
        return [], f"{contract.KINDS_PACKAGE}.classes", build.Needs()

    def _environment(self, venv: Path) -> dict[str, str]:
        """Only what programs need: the launcher's own variables may hold credentials."""
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"VIRTUAL_ENV": str(venv)}
        if self.sandbox.namespaces:
            return env | {"PATH": f"{venv}/bin:{_SYSTEM_PATH}", "HOME": "/tmp"}
        return env | {"PATH": build.activated(venv)["PATH"], "HOME": str(Path.home())}

    def _fork_server(self, program: Program) -> ForkServer:
        if program.entrypoint["kind"] != "exec":
            key = repr((program.python, program.entrypoint, self.spec.envs, self.site.package)).encode(errors="replace")
            program.imports_file = self.site.folder.parent / f"imports-{hashlib.sha256(key).hexdigest()[:16]}.json"
        return ForkServer(program, self.site)

    def _sandbox_config(self, shown: set[Path]) -> contract.SandboxConfig:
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
            self.sandbox = SandboxStatus(
                namespaces=not reason, network=self.spec.network or bool(reason), reason=reason
            )
            if reason and self.spec.sandbox == "required":
                raise LaunchError(
                    f"The spec requires a sandbox, and this machine allows none: {reason}.",
                    hint="Run as root, allow user namespaces, or set `sandbox: auto`.",
                    reason="sandbox",
                )
        if not self.spec.network and self.sandbox.network:
            self.notes.append("`network: false` is not in force, since there is no sandbox.")

    async def _sandbox_trouble(self) -> str:
        """Why this machine allows no sandbox, or "" if it does. It is found out by making one."""
        package, boxes = await build.guest_package(None), self._directory / "boxes"
        for name in ("workspace", "tmp"):
            (boxes / "trial" / name).mkdir(parents=True, exist_ok=True)
        site = Site(package, package, boxes, self._sandbox_config({package, Path(build.BASE_PYTHON).parent.parent}))
        try:
            for _ in range(_TRIALS):
                entrypoint = contract.ExecProgram(kind="exec", argv=["true"], env={})
                fork_server = ForkServer(Program("a trial", [build.BASE_PYTHON, "-S"], {}, entrypoint), site)
                try:
                    process = await fork_server.spawn("trial", Tail())
                    await asyncio.wait([process.gone])
                except LaunchError as refusal:
                    return refusal.message
                except RolloutLost as error:
                    if "Traceback" in error.message:
                        return error.message.rpartition("\n")[2]
                    continue
                finally:
                    await fork_server.close()
                # A trial that was merely killed says nothing of what the machine allows.
                if process.code == 0:
                    return ""
                if process.code is not None and process.code > 0:
                    return process.tail.text().strip().rpartition("\n")[2] or str(process.death)
        finally:
            shutil.rmtree(boxes / "trial", ignore_errors=True)
        raise LaunchError(f"A trial of the sandbox was killed {_TRIALS} times.", hint="Is the machine out of memory?")


def _variables(spec: Spec) -> dict[str, str]:
    if missing := [name for name in spec.secrets if name not in os.environ]:
        raise SpecError(f"The secret {missing[0]} is not set.", hint="Export it where the fleet is launched.")
    return spec.envs | {name: os.environ[name] for name in spec.secrets}
