"""What every kind of box provides. Leases, limits, files and faults are written once, above this."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from envfleet.guest import contract
from envfleet.isolation.cgroups import Strike
from envfleet.runtimes.rpc import RpcProcess
from envfleet.runtimes.stdio import Tail
from envfleet.wire.status import ResourceUse


@dataclass(eq=False)
class Program:
    """What runs in a box, and the Python and variables that it is started with."""

    name: str
    python: list[str]
    env: dict[str, str]
    entrypoint: contract.Entrypoint
    imports_file: Path | None = None  # Where what it imports is remembered.


@dataclass(frozen=True)
class Usage:
    """What a box holds now. `unnamed` is the bytes of its open files that no folder lists."""

    memory: int
    processes: int
    threads: int
    unnamed: int


class Box(ABC):
    """A small machine for one server: its own files, ports, memory, process ids and share of the CPU.

    All that it writes lies under `folder` on the node. Its processes know its workspace as `workspace`.
    To interrupt a program, use the process that `run` gave.
    """

    folder: str
    workspace: str
    had_transfer = False  # A transfer may outlast the box, so its folder must then pass to no other.

    @abstractmethod
    async def start(self) -> None:
        """Make it ready for `run`. Raises OSError if the node cannot."""

    @abstractmethod
    async def run(self, program: Program, tail: Tail) -> RpcProcess:
        """Start a program beside those that already run in it. Raises `RolloutLost` once it has been killed."""

    @abstractmethod
    async def usage(self) -> Usage:
        """What it holds now."""

    @abstractmethod
    def totals(self) -> ResourceUse:
        """What it has used so far. Once it has been killed, this is final."""

    @abstractmethod
    def strike(self) -> Strike | None:
        """What it has ever been refused, if anything. This is asked before each reply is believed, so it is quick."""

    @abstractmethod
    def has_jobs(self) -> bool:
        """Whether it is known to hold processes besides its programs. This is as quick as `strike`."""

    @abstractmethod
    def pause(self) -> None:
        """Before `kill`: keep it from taking or freeing anything more, as far as that can be done at once."""

    @abstractmethod
    async def kill(self) -> None:
        """End all that runs in it, and remove it with its files. It may be at any point of starting."""
