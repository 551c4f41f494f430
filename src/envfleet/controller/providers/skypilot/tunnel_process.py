"""The process behind `Tunnel`. Its arguments are its folder, the descriptor of its lock, and its owner's pid or 0.

Each connection becomes one request to a pod's `portforward`, through a `kubectl proxy`, which does the logging in.
`kubectl port-forward` would take a process for each pod, and it ends all of its connections when one is reset.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import sys
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from envfleet.controller.providers.skypilot.driver.messages import Pod
from envfleet.controller.providers.skypilot.resources import PORT
from envfleet.system.home import write_atomically
from envfleet.system.process import ProcessId
from envfleet.system.tuning import prepare_process

_LOOK_EVERY = 0.1
_CONNECT_WITHIN = 30
_PIECE = 2**16
_PROTOCOL = "v4.channel.k8s.io"
_DATA = b"\0"  # A message's first byte is its channel. The other channel carries errors.
_PORT_BYTES = 2  # Each channel begins with the port's number.
# Whichever of kubectl and this process ends first, even by SIGKILL, the shell ends its group.
_TIED_TO_US = '{ "$@" </dev/null; kill 0; } & read _; kill 0'
_sockets = itertools.count(1)
_log = logging.getLogger(__name__)


class Proxy:
    """The way to one context's API server. Its kubectl is started when it is needed and does not run."""

    def __init__(self, context: str | None) -> None:
        self._context = context
        self._socket = Path(f"proxy-{next(_sockets)}")  # Relative, since such a path may have only 100 bytes.
        self._process: asyncio.subprocess.Process | None = None
        self._starting, self._is_listening = asyncio.Lock(), False
        self._http = aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(self._socket), limit=0))

    async def connect(self, pod: Pod) -> aiohttp.ClientWebSocketResponse:
        """A new connection to the pod's agent."""
        url = f"http://localhost/api/v1/namespaces/{pod['namespace']}/pods/{pod['name']}/portforward?ports={PORT}"
        async with asyncio.timeout(_CONNECT_WITHIN):
            await self._keep_running()
            return await self._http.ws_connect(url, protocols=[_PROTOCOL])

    async def _keep_running(self) -> None:
        async with self._starting:
            if self._process is None or self._process.returncode is not None:
                self._is_listening = False
                self._socket.unlink(missing_ok=True)
                command = ["kubectl", "proxy", f"--unix-socket={self._socket}", "--accept-paths=/portforward$"]
                command += [f"--context={self._context}"] if self._context else []
                self._process = await asyncio.create_subprocess_exec(
                    *("/bin/sh", "-c", _TIED_TO_US, "sh", *command),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.DEVNULL,
                    start_new_session=True,
                )
            while not self._is_listening:
                try:
                    _, probe = await asyncio.open_unix_connection(str(self._socket))
                except (FileNotFoundError, ConnectionRefusedError):  # The file is there before kubectl listens.
                    if self._process.returncode is not None:
                        raise ChildProcessError from None
                    await asyncio.sleep(0.02)
                else:
                    probe.close()
                    self._is_listening = True


async def _carry(proxy: Proxy, pod: Pod, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Carry one connection, until either side ends it."""
    try:
        async with await proxy.connect(pod) as websocket:
            ways = [asyncio.create_task(_to_pod(reader, websocket)), asyncio.create_task(_from_pod(websocket, writer))]
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            for way in ways:
                way.cancel()
            await asyncio.gather(*ways, return_exceptions=True)
    except ChildProcessError:
        pass  # kubectl has logged why.
    except aiohttp.WSServerHandshakeError as error:
        _log.warning("The API server answered %s to a port-forward to the pod %s.", error.status, pod["name"])
    except (aiohttp.ClientError, OSError) as error:
        _log.warning("A port-forward to the pod %s failed: %r.", pod["name"], error)
    finally:
        writer.close()


async def _to_pod(reader: asyncio.StreamReader, websocket: aiohttp.ClientWebSocketResponse) -> None:
    while data := await reader.read(_PIECE):
        await websocket.send_bytes(_DATA + data)


async def _from_pod(websocket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    begun: set[bytes] = set()
    async for message in websocket:
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            continue
        channel, data = message.data[:1], message.data[1:]
        if channel not in begun:
            begun.add(channel)
            data = data[_PORT_BYTES:]
        if channel == _DATA:
            writer.write(data)
            await writer.drain()
        elif data:
            return


async def _listen(node: str, proxies: dict[str | None, Proxy]) -> asyncio.Server:
    pod: Pod = json.loads(Path(f"{node}.json").read_bytes())
    if pod["context"] not in proxies:
        proxies[pod["context"]] = Proxy(pod["context"])
    port_file = Path(f"{node}.port")
    port = int(port_file.read_text()) if port_file.exists() else 0
    server = await asyncio.start_server(partial(_carry, proxies[pod["context"]], pod), "127.0.0.1", port)
    try:
        if not port:
            write_atomically(port_file.absolute(), str(server.sockets[0].getsockname()[1]).encode())
    except OSError:
        server.close()
        raise
    return server


async def serve(owner: ProcessId | None) -> None:
    """Keep a port open for each node that the working folder names, until there is none."""
    proxies: dict[str | None, Proxy] = {}
    servers: dict[str, asyncio.Server] = {}
    while (nodes := {file.stem for file in Path().glob("*.json")}) and (owner is None or owner.alive()):
        for node in servers.keys() - nodes:
            servers.pop(node).close()
        for node in nodes - servers.keys():
            with contextlib.suppress(OSError):  # It has just been removed, or its old port is still taken.
                servers[node] = await _listen(node, proxies)
        await asyncio.sleep(_LOOK_EVERY)


def main() -> None:
    """Run with the arguments of the command line."""
    folder, lock, owner = sys.argv[1:]
    os.set_inheritable(int(lock), False)
    os.chdir(folder)
    prepare_process()
    uvloop.new_event_loop().run_until_complete(serve(ProcessId.of(int(owner)) if int(owner) else None))
    os._exit(0)  # Open connections end with the process.


if __name__ == "__main__":
    main()
