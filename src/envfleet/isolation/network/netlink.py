"""Routes and listening sockets of the network that a netlink socket was made in. See rtnetlink(7) and sock_diag(7)."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from envfleet.isolation.network.maker import DEVICE, RELAY_PORT
from envfleet.isolation.network.packets import TCP, UDP

CLOSED_PORT = RELAY_PORT + 1
SOCK_DIAG = 4
_ERROR, _DONE, _LIST_SOCKETS, _GET_LINK, _ADD_ROUTE, _ADD_RULE, _DELETE_RULE = 2, 3, 20, 18, 24, 32, 33
_REQUEST, _ACKNOWLEDGE, _DUMP, _CREATE = 0x1, 0x4, 0x300, 0x400
_MAIN_TABLE, _LOCAL_TABLE = 254, 255
_LINK_NAME = 3
_ROUTE_TARGET, _ROUTE_DEVICE, _ROUTE_SOURCE = 1, 4, 7
_RULE_DEVICE, _RULE_PRIORITY, _RULE_PROTOCOL, _RULE_SOURCE_PORTS, _RULE_TARGET_PORTS = 3, 6, 22, 23, 24
# The routing rules, in the order in which they are tried.
_FROM_DEVICE, _FROM_RELAY, _PORTS_INSIDE, _OTHER_PORTS, _OTHER_PROTOCOLS = range(1, 6)
_WAITING_STATE = {TCP: 10, UDP: 7}  # Listening, and unconnected.


class Listener(NamedTuple):
    """A socket that waits for connections or datagrams."""

    address: str
    inode: int


def route_through_device(routes: socket.socket, address: str) -> None:
    """Send all TCP and UDP out by the tun device, even what is meant for loopback. What comes in by it is delivered."""
    (link,) = _ask(routes, _GET_LINK, 0, bytes(16) + _attribute(_LINK_NAME, DEVICE.encode() + b"\0"))
    for target, bits, source in (("0.0.0.0", 0, address), ("127.0.0.0", 8, "127.0.0.1")):
        route = struct.pack("8B4x", socket.AF_INET, bits, 0, 0, _MAIN_TABLE, 4, 253, 1)  # Static, on the link, unicast.
        route += _attribute(_ROUTE_TARGET, socket.inet_aton(target)) + _attribute(_ROUTE_DEVICE, link[4:8])
        _ask(routes, _ADD_ROUTE, _CREATE, route + _attribute(_ROUTE_SOURCE, socket.inet_aton(source)))
    _add_rule(routes, _FROM_DEVICE, _LOCAL_TABLE, _attribute(_RULE_DEVICE, DEVICE.encode() + b"\0"))
    relay_ports = struct.pack("HH", RELAY_PORT, CLOSED_PORT)
    _add_rule(routes, _FROM_RELAY, _MAIN_TABLE, _attribute(_RULE_SOURCE_PORTS, relay_ports))
    for protocol in (TCP, UDP):
        _add_rule(routes, _OTHER_PORTS, _MAIN_TABLE, _attribute(_RULE_PROTOCOL, bytes([protocol])))
    _add_rule(routes, _OTHER_PROTOCOLS, _LOCAL_TABLE, b"")
    _ask(routes, _DELETE_RULE, 0, _rule(0, _LOCAL_TABLE))


def keep_inside(routes: socket.socket, protocol: int, port: int) -> None:
    """From now on, deliver what goes to or comes from this port of the network's own addresses directly."""
    for end in (_RULE_SOURCE_PORTS, _RULE_TARGET_PORTS):
        selector = _attribute(_RULE_PROTOCOL, bytes([protocol])) + _attribute(end, struct.pack("HH", port, port))
        _add_rule(routes, _PORTS_INSIDE, _LOCAL_TABLE, selector)


def listeners(sockets: socket.socket, protocol: int, port: int) -> list[Listener]:
    """The sockets that wait on this port, those of IPv4 first."""
    found = []
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        query = struct.pack("BB2xI", family, protocol, 1 << _WAITING_STATE[protocol]) + struct.pack("!H46x", port)
        try:
            rows = _ask(sockets, _LIST_SOCKETS, _DUMP, query)
        except FileNotFoundError:
            if family == socket.AF_INET:
                raise
            rows = []  # The kernel has no IPv6.
        for row in rows:
            if int.from_bytes(row[4:6]) == port:
                address = socket.inet_ntop(family, row[8 : 8 + size]).removeprefix("::ffff:")
                found.append(Listener(address, struct.unpack_from("I", row, 68)[0]))
    return found


def _add_rule(routes: socket.socket, priority: int, table: int, selector: bytes) -> None:
    _ask(routes, _ADD_RULE, _CREATE, _rule(priority, table) + selector)


def _rule(priority: int, table: int) -> bytes:
    look_in_table = 1
    header = struct.pack("B3xB2xB4x", socket.AF_INET, table, look_in_table)
    return header + _attribute(_RULE_PRIORITY, struct.pack("I", priority))


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _ask(link: socket.socket, kind: int, flags: int, body: bytes) -> list[bytes]:
    """The kernel's rows in reply to a request. It answers before `send` returns, so nothing here waits."""
    link.send(struct.pack("IHH8x", 16 + len(body), kind, _REQUEST | _ACKNOWLEDGE | flags) + body)
    rows: list[bytes] = []
    while True:
        for reply_kind, row in _messages(link.recv(65536)):
            if reply_kind not in (_ERROR, _DONE):
                rows.append(row)
            elif number := -struct.unpack_from("i", row)[0]:
                raise OSError(number, f"netlink: {os.strerror(number)}")
            else:
                return rows


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        size, kind = struct.unpack_from("IH", data)
        yield kind, data[16:size]
        data = data[size + -size % 4 :]
