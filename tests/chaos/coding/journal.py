"""Which commands really ran, as told by the commands and not by the fleet."""

import asyncio
import contextlib
from collections import Counter


class Journal:
    """A server outside every node. A command gives it its name, and goes on only when that has been noted."""

    def __init__(self, host):
        self._host, self._port = host, None
        self._runs, self._finished, self._run_again = Counter(), set(), 0

    @property
    def commands_finished(self):
        return len(self._finished)

    @contextlib.asynccontextmanager
    async def serving(self):
        async with await asyncio.start_server(self._note, self._host) as server:
            self._port = server.sockets[0].getsockname()[1]
            yield

    def command(self, name):
        """A line for bash that reports a run of the command with this name."""
        return f"(exec 3<>/dev/tcp/{self._host}/{self._port}; echo {name} >&3; read -u 3)"

    def finished(self, name):
        """The client has this command's result, so it must never run again."""
        self._finished.add(name)

    def audit(self):
        return {
            "commands_finished": self.commands_finished,
            "finished_commands_run_again": self._run_again,
            "finished_commands_never_run": len(self._finished - self._runs.keys()),
            "commands_in_flight_run_again": self._runs.total() - len(self._runs) - self._run_again,
        }

    async def _note(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            if name := (await reader.readline()).decode().strip():
                self._runs[name] += 1
                self._run_again += name in self._finished
                writer.write(b"\n")
