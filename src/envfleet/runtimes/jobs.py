"""The processes in a box that are not envfleet's own, and which of them a snapshot may do without. Pure."""

from collections.abc import Iterable
from typing import NamedTuple

from envfleet.errors import Unsaveable
from envfleet.guest import contract

_MAX_NAMED = 3


class Job(NamedTuple):
    """A process, by its command's name. A service was running when setup ended, or descends from one that was."""

    name: str
    is_service: bool


def of_processes(processes: Iterable[contract.Process]) -> list[Job]:
    """The jobs that these processes are."""
    listed = list(processes)
    children: dict[int, list[int]] = {}
    for process in listed:
        children.setdefault(process["parent"], []).append(process["pid"])
    services = [process["pid"] for process in listed if process["from_setup"]]
    for pid in services:  # The list grows meanwhile.
        services += children.pop(pid, [])
    known = set(services)
    return [Job(process["name"], process["pid"] in known) for process in listed]


def check_only_services(jobs: list[Job]) -> None:
    """Raise `Unsaveable` if any job is not a service."""
    if others := [job for job in jobs if not job.is_service]:
        raise Unsaveable(f"it has started a process that still runs: {names_of(others)}")


def check_none(services: list[Job]) -> None:
    """Raise `Unsaveable` if there are services, for a rollout that has no way to start them again."""
    if services:
        raise Unsaveable(f"its setup left {names_of(services)} running, and the spec has no `snapshot.restart`")


def check_restarted(services: str, running: list[Job]) -> None:
    """Raise `Unsaveable` if nothing runs in the restored box of a rollout that had these `services`."""
    if not running:
        raise Unsaveable(
            f"its setup left {services} running, and neither `snapshot.restart` nor `__setstate__` started a process"
        )


def names_of(jobs: list[Job]) -> str:
    """The first few of their names, for a message."""
    names = sorted({job.name for job in jobs})
    return ", ".join(f"`{name}`" for name in names[:_MAX_NAMED]) + (" and more" if names[_MAX_NAMED:] else "")
