"""Makes network namespaces for the agent, which cannot leave its own.

It is run as a script, with the standard library alone. Its arguments are a socket's number and, for an agent that is
not root, the descriptor of the user namespace to join, or "new". It answers each request with an error's text, or
with descriptors.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import socket
import stat
import struct
import sys
from pathlib import Path
from typing import NamedTuple, TypedDict

DEVICE = "eth0"
RELAY_PORT = 1  # No process of a box may bind so low a port.
MTU = 65520
LOWEST_OWN_PORT = 54  # Above DNS, so that a model cannot answer the name lookups of its reward.
_NEWNS, _NEWUSER, _NEWNET = 0x20000, 0x10000000, 0x40000000
_ALL_PRIVATE = 0x44000  # The flags of mount(2) that keep later mounts from spreading to other namespaces.
_SET_FLAGS, _SET_ADDRESS, _SET_MASK, _SET_MTU, _MAKE_TUN = 0x8914, 0x8916, 0x891C, 0x8922, 0x400454CA
_UP, _TUN_WITHOUT_HEADER = 1, 0x1001
_SOCK_DIAG = 4
_TUN, _TUN_NUMBER = "/dev/net/tun", os.makedev(10, 200)
_libc = ctypes.CDLL(None, use_errno=True)


class Request(TypedDict):
    """Set up a network: a new one, or the one whose descriptor is attached. With no `address` it has no way out."""

    address: str
    lowest_port: int


class Reply(TypedDict):
    """It comes with the user namespace and the network namespace, and then a `WayOut` if one was asked for."""

    error: str
    reusable: bool


class WayOut(NamedTuple):
    """The descriptors by which the agent carries a network's traffic."""

    device: int
    relay: int  # A listener.
    routes: int  # This and the next are netlink sockets.
    sockets: int
    reserved_ports: int


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter_user_namespace(which: str) -> None:
    if which != "new":
        _check(_libc.setns(int(which), _NEWUSER))
        return
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEWUSER))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)


def _make_settings_writable() -> None:
    """Containers mount /proc/sys read-only. Root may have a /proc of its own, which no other process sees."""
    if os.statvfs("/proc/sys").f_flag & os.ST_RDONLY:
        with contextlib.suppress(OSError):  # A network with no way out can do without.
            _check(_libc.unshare(_NEWNS))
            _check(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_ALL_PRIVATE), None))
            _check(_libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None))


def _configure(device: str, command: int, value: bytes) -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, command, struct.pack("16s24s", device.encode(), value))


def _set(name: str, value: int) -> None:
    Path("/proc/sys/net", name).write_text(str(value))


def _open_tun() -> int:
    if os.path.exists(_TUN) or os.geteuid():
        return os.open(_TUN, os.O_RDWR | os.O_NONBLOCK)
    # Containers often lack the file, though root may use the device.
    name = f"/dev/envfleet-tun-{os.urandom(8).hex()}"
    os.mknod(name, stat.S_IFCHR | 0o600, _TUN_NUMBER)
    try:
        return os.open(name, os.O_RDWR | os.O_NONBLOCK)
    finally:
        os.unlink(name)


def _connect(address: str, made: list[int]) -> None:
    """Add the descriptors of a `WayOut` to `made`, in its order."""
    made.append(_open_tun())
    fcntl.ioctl(made[-1], _MAKE_TUN, struct.pack("16sH22x", DEVICE.encode(), _TUN_WITHOUT_HEADER))
    if os.path.exists("/proc/sys/net/ipv6"):
        _set(f"ipv6/conf/{DEVICE}/disable_ipv6", 1)
    # The device carries packets from and to loopback addresses, which the kernel would otherwise take for forgeries.
    for name, value in (("route_localnet", 1), ("accept_local", 1), ("rp_filter", 0)):
        _set(f"ipv4/conf/{DEVICE}/{name}", value)
    _set("ipv4/conf/all/rp_filter", 0)
    for command, text in ((_SET_ADDRESS, address), (_SET_MASK, "255.255.255.255")):
        _configure(DEVICE, command, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(text)))
    _configure(DEVICE, _SET_MTU, struct.pack("i", MTU))
    _configure(DEVICE, _SET_FLAGS, struct.pack("H", _UP))
    made.append(socket.create_server(("0.0.0.0", RELAY_PORT), backlog=4096).detach())
    for protocol in (socket.NETLINK_ROUTE, _SOCK_DIAG):
        made.append(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol).detach())
    made.append(os.open("/proc/sys/net/ipv4/ip_local_reserved_ports", os.O_WRONLY))


def _make(request: Request, given: list[int], made: list[int]) -> Reply:
    _check(_libc.setns(given[0], _NEWNET) if given else _libc.unshare(_NEWNET))
    for kind in ("user", "net"):
        made.append(os.open(f"/proc/self/ns/{kind}", os.O_RDONLY))
    _configure("lo", _SET_FLAGS, struct.pack("H", _UP))
    if request["address"]:
        _connect(request["address"], made)
    try:
        _set("ipv4/ip_unprivileged_port_start", request["lowest_port"])
        _set("ipv4/tcp_max_tw_buckets", 0)  # A socket in TIME_WAIT would keep its port from the next rollout.
    except OSError:  # Containers mount these settings read-only.
        return Reply(error="", reusable=False)
    return Reply(error="", reusable=not given)


def main() -> None:
    """Serve until the agent goes."""
    agent = socket.socket(fileno=int(sys.argv[1]))
    user_namespaces = sys.argv[2:]
    _make_settings_writable()
    while True:
        data, given, _, _ = socket.recv_fds(agent, 1024, 1)
        if not data:
            return
        made: list[int] = []
        try:
            if user_namespaces:
                _enter_user_namespace(user_namespaces[0])
                user_namespaces = []
            reply = _make(json.loads(data), given, made)
        except OSError as error:
            reply = Reply(error=str(error), reusable=False)
        socket.send_fds(agent, [json.dumps(reply).encode()], made)
        for descriptor in (*given, *made):
            os.close(descriptor)


if __name__ == "__main__":
    main()
