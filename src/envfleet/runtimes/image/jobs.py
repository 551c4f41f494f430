"""Sorts an image box's processes into envfleet's own, its services, and the rest."""

from collections.abc import Iterable

from envfleet.guest import contract
from envfleet.runtimes import jobs
from envfleet.runtimes.image import kit
from envfleet.runtimes.image import processes as box_processes
from envfleet.shell import processes

ENDLESS_SLEEP = [*kit.command("sleep"), "2000000000"]  # What an ENTRYPOINT is given for its CMD.
_SLEEP_LINE = "".join(f"{word}\0" for word in ENDLESS_SLEEP).encode()


class Services:
    """What ran in a box when its setup ended, and its ENTRYPOINT. A mark finds what has left its parent since."""

    def __init__(self) -> None:
        self.marks: set[int] = set()
        self._processes: set[tuple[int, bytes]] = set()  # Each is a pid and its start.

    def note(self, pids: Iterable[int]) -> None:
        """Take these processes for services."""
        for pid in pids:
            if fields := processes.stat(f"/proc/{pid}"):
                self._processes.add((pid, fields[19]))
                self.marks |= {box_processes.mark_of(pid)} - {-1}

    def jobs_among(self, pids: Iterable[int]) -> list[jobs.Job]:
        """Those that still run, but for the endless sleep and what waits for it. This blocks."""
        found = {pid: process for pid in pids if (process := self._read(pid))}
        for pid in [pid for pid in found if found[pid]["from_setup"] and _is_endless_sleep(pid)]:
            while pid in found:
                pid = found.pop(pid)["parent"]
        return jobs.of_processes(found.values())

    def _read(self, pid: int) -> contract.Process | None:
        head, _, rest = processes.read(f"/proc/{pid}/stat").rpartition(b") ")
        fields = rest.split()
        if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
            return None
        return contract.Process(
            pid=pid,
            parent=int(fields[1]),
            name=head.partition(b"(")[2].decode(errors="replace"),
            from_setup=(pid, fields[19]) in self._processes or box_processes.mark_of(pid) in self.marks,
        )


def _is_endless_sleep(pid: int) -> bool:
    return processes.read(f"/proc/{pid}/cmdline") == _SLEEP_LINE
