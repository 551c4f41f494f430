"""The agent's end of a box's tun device.

The first packet of each connection comes here. If the box itself listens on that port, the port is kept inside from
then on. Otherwise the agent connects in the box's place, and turns the packets back to a listener of its own in the
box's network, the relay. So the kernel speaks TCP on both sides, and a connection succeeds only if the real one did.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import socket
import struct
from collections import OrderedDict
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from envfleet.isolation.network import netlink, packets
from envfleet.isolation.network.access import DNS_PORT, Access
from envfleet.isolation.network.maker import MTU, RELAY_PORT, WayOut
from envfleet.isolation.network.packets import TCP, UDP, Ends

MAX_CONNECTIONS = 2048
MAX_PORTS_INSIDE = 1024  # More still work, but their packets pass through here.
MAX_QUEUED_DATAGRAMS = 64
CONNECT_TIMEOUT = 130  # The kernel of the box has given up by then.
MAX_UDP_FLOWS = 256  # Each name lookup is one. Past this, the flow that was used longest ago is ended.
DNS_IDLE_SECONDS, UDP_IDLE_SECONDS = 10, 120  # A flow holds one of the node's ports until it is this idle.
_ALIASES = range(1024, 17408)
_PACKETS_AT_ONCE = 32
_CHUNK = 2**18
_NODE_IS_SHORT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL, errno.EAGAIN)


@dataclass
class _Connection:
    """A TCP connection out of the box. The relay sees it come from the port `alias`."""

    ends: Ends
    opening_number: int
    alias: int
    turned_to: int = 0  # The relay's port, or a closed one to refuse it. It is 0 until that is decided.
    accepted: "asyncio.Future[socket.socket]" = field(default_factory=asyncio.Future)


@dataclass
class _Flow:
    """The UDP packets between two ends that wait to be sent, and the task that carries them."""

    packets: "asyncio.Queue[bytes]"
    task: "asyncio.Task[None]"


class Gateway:
    """Carries one box's traffic. `trouble` is set once the node itself has failed a connection."""

    def __init__(self, address: str, way_out: WayOut, access: Access) -> None:
        """The descriptors of `way_out` are the gateway's from now on."""
        self.used = False
        self.trouble: OSError | None = None
        self._address, self._access = address, access
        self._device, self._reserved_ports = way_out.device, way_out.reserved_ports
        self._relay = socket.socket(fileno=way_out.relay)
        self._routes, self._sockets = socket.socket(fileno=way_out.routes), socket.socket(fileno=way_out.sockets)
        self._inside: set[tuple[int, int]] = set()
        self._by_ends: dict[Ends, _Connection] = {}
        self._by_alias: dict[int, _Connection] = {}
        self._open_aliases: set[int] = set()
        self._aliases = itertools.cycle(_ALIASES)
        self._flows: OrderedDict[Ends, _Flow] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    def start(self) -> None:
        """Set up the box's routes, and begin to carry its traffic."""
        netlink.route_through_device(self._routes, self._address)
        self._relay.setblocking(False)
        self._loop.add_reader(self._device, self._read)
        self._loop.add_reader(self._relay.fileno(), self._accept)

    async def close(self) -> None:
        """End every connection, and remove the device."""
        self._loop.remove_reader(self._device)
        self._loop.remove_reader(self._relay.fileno())
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for each in (self._relay, self._routes, self._sockets):
            each.close()
        os.close(self._reserved_ports)
        await asyncio.to_thread(os.close, self._device)  # The kernel takes tens of milliseconds to remove it.

    def _read(self) -> None:
        self.used = True
        for _ in range(_PACKETS_AT_ONCE):
            try:
                packet = os.read(self._device, MTU)
                if (ends := packets.ends_of(packet)) is not None:
                    (self._take_tcp if ends.protocol == TCP else self._take_udp)(ends, packet)
            except BlockingIOError:
                return
            except OSError as error:
                self.trouble = error
                self._loop.remove_reader(self._device)
                return

    def _write(self, packet: bytes | bytearray) -> None:
        with contextlib.suppress(OSError):  # As on any network, a packet may be lost.
            os.write(self._device, packet)

    def _take_tcp(self, ends: Ends, packet: bytes) -> None:
        if ends.source_port <= netlink.CLOSED_PORT:  # From the relay, to a program of the box.
            if answered := self._by_alias.get(ends.target_port):
                self._write(packets.turned_back(packet, answered.ends.target_port, answered.ends.source_port))
            return
        connection, number = self._by_ends.get(ends), packets.opening_number(packet)
        if number is not None and (connection is None or connection.opening_number != number):  # A new connection.
            self._by_ends.pop(ends, None)
            if self._stays_inside(ends):
                self._write(packet)
            else:
                self._open(ends, number, packet)
        elif connection is None:  # Between two programs of the box, on a port with no rule of its own.
            if self._is_own(ends.target):
                self._write(packet)
        elif connection.turned_to:  # From a program of the box, to the relay.
            self._write(packets.turned_back(packet, connection.alias, connection.turned_to))

    def _take_udp(self, ends: Ends, packet: bytes) -> None:
        if self._stays_inside(ends):
            self._write(packet)
            return
        if ends not in self._flows:
            if len(self._flows) >= MAX_UDP_FLOWS:
                self._flows.popitem(last=False)[1].task.cancel()
            queue: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED_DATAGRAMS)
            self._flows[ends] = _Flow(queue, self._run(self._carry_udp(ends, queue)))
        self._flows.move_to_end(ends)
        with contextlib.suppress(asyncio.QueueFull):
            self._flows[ends].packets.put_nowait(packet)

    def _is_own(self, host: str) -> bool:
        return host.startswith("127.") or host == self._address

    def _stays_inside(self, ends: Ends) -> bool:
        """Whether the box itself listens where a packet is going. If so, later packets skip the gateway."""
        protocol, port = ends.protocol, ends.target_port
        if not self._is_own(ends.target) or port <= netlink.CLOSED_PORT:
            return False
        if port in self._access.rules.node_ports:  # Or a model could pose as a service that its reward trusts.
            return False
        if (protocol, port) in self._inside:
            return True
        if not netlink.listeners(self._sockets, protocol, port):
            return False
        if len(self._inside) < MAX_PORTS_INSIDE:
            self._inside.add((protocol, port))
            # A connection that happened to come from this port would be kept inside too.
            os.pwrite(self._reserved_ports, ",".join(str(each) for _, each in self._inside).encode(), 0)
            netlink.keep_inside(self._routes, protocol, port)
        return True

    def _open(self, ends: Ends, number: int, packet: bytes) -> None:
        alias = next(each for each in self._aliases if each not in self._open_aliases)
        # An ended connection is remembered until its alias comes round again, so that its last packets get through.
        if (oldest := self._by_alias.get(alias)) and self._by_ends.get(oldest.ends) is oldest:
            del self._by_ends[oldest.ends]
        connection = self._by_ends[ends] = self._by_alias[alias] = _Connection(ends, number, alias)
        if len(self._open_aliases) >= MAX_CONNECTIONS:
            self._turn(connection, packet, netlink.CLOSED_PORT)
        else:
            self._open_aliases.add(alias)
            self._run(self._carry_tcp(connection, packet))

    def _turn(self, connection: _Connection, packet: bytes, port: int) -> None:
        connection.turned_to = port
        self._write(packets.turned_back(packet, connection.alias, port))

    def _accept(self) -> None:
        try:
            inner, (_, alias) = self._relay.accept()
        except OSError as error:
            if error.errno in _NODE_IS_SHORT:
                self.trouble = error
                self._loop.remove_reader(self._relay.fileno())
            return
        if alias in self._open_aliases and not (accepted := self._by_alias[alias].accepted).done():
            accepted.set_result(inner)
        else:
            inner.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _connect(self, ends: Ends, sockets: contextlib.ExitStack) -> socket.socket | None:
        """A socket of the node's, connected to what the box asked for. None if that is forbidden or fails."""
        try:
            for host in await self._access.destinations(ends.protocol, ends.target, ends.target_port):
                if (outer := await _dial(ends.protocol, host, ends.target_port, sockets)) is not None:
                    return outer
        except OSError as error:
            if error.errno in _NODE_IS_SHORT:
                self.trouble = error
        return None

    async def _carry_tcp(self, connection: _Connection, first_packet: bytes) -> None:
        with contextlib.ExitStack() as sockets, contextlib.suppress(TimeoutError):
            sockets.callback(self._open_aliases.discard, connection.alias)
            outer = await self._connect(connection.ends, sockets)
            self._turn(connection, first_packet, netlink.CLOSED_PORT if outer is None else RELAY_PORT)
            if outer is not None:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    inner = sockets.enter_context(await connection.accepted)
                await _join(inner, outer)

    async def _carry_udp(self, ends: Ends, queue: "asyncio.Queue[bytes]") -> None:
        patience = DNS_IDLE_SECONDS if ends.target_port == DNS_PORT else UDP_IDLE_SECONDS

        def keep_open() -> None:
            if not idle.expired():
                idle.reschedule(self._loop.time() + patience)

        def reply(outer: socket.socket) -> None:
            keep_open()
            with contextlib.suppress(OSError):
                self._write(packets.udp_reply(ends, outer.recv(MTU - packets.UDP_HEADERS)))

        with contextlib.ExitStack() as sockets, contextlib.suppress(TimeoutError):
            sockets.callback(self._forget_flow, ends, queue)
            if (outer := await self._connect(ends, sockets)) is None:
                return
            async with asyncio.timeout(patience) as idle:
                self._loop.add_reader(outer.fileno(), reply, outer)
                sockets.callback(self._loop.remove_reader, outer.fileno())
                while True:
                    data = packets.udp_data(await queue.get())
                    keep_open()
                    with contextlib.suppress(OSError):
                        outer.send(data)

    def _forget_flow(self, ends: Ends, queue: "asyncio.Queue[bytes]") -> None:
        if ends in self._flows and self._flows[ends].packets is queue:  # A newer flow may have the same ends.
            del self._flows[ends]


async def _dial(protocol: int, host: str, port: int, sockets: contextlib.ExitStack) -> socket.socket | None:
    """A connected socket, or None if nothing listens at this address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    outer = sockets.enter_context(socket.socket(family, socket.SOCK_DGRAM if protocol == UDP else socket.SOCK_STREAM))
    outer.setblocking(False)
    try:
        if protocol == UDP:  # An event loop would take "no port is free" for "not yet".
            outer.connect((host, port))
        else:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await asyncio.get_running_loop().sock_connect(outer, (host, port))
    except OSError as error:
        lacks_ipv6 = family == socket.AF_INET6 and error.errno == errno.EADDRNOTAVAIL
        if lacks_ipv6 or isinstance(error, ConnectionRefusedError):
            return None
        raise
    return outer


async def _join(inner: socket.socket, outer: socket.socket) -> None:
    """Copy both ways until both have ended. If either breaks, the other is reset, so that it cannot pass for whole."""
    try:
        for each in (inner, outer):
            each.setblocking(False)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.TaskGroup() as copies:
            copies.create_task(_copy(inner, outer))
            copies.create_task(_copy(outer, inner))
    except* OSError:
        for each in (inner, outer):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(target, data)
    target.shutdown(socket.SHUT_WR)
