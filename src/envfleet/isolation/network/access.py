"""What a box may reach outside itself."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import re
import socket
from dataclasses import dataclass

import psutil

from envfleet.isolation.network import netlink

DNS_PORT = 53
# SkyPilot's API server and job service, and Ray's dashboard at its own port and at SkyPilot's. All take jobs.
_JOB_PORTS = frozenset([46580, 46590, 8265, 8266])
# More of Ray's, which other programs use too: SkyPilot's choice for its GCS, the client server and the job agent.
_RAY_PORTS = frozenset([6380, 10001, 52365])
# Azure's and Alibaba's metadata services, which are not link-local.
_METADATA = frozenset(["168.63.129.16", "100.100.100.200"])
_INFRASTRUCTURE = re.compile(
    r"^(?:ray::|ray-dashboard|SkyPilot:)|/ray/(?:core|dashboard|_private|autoscaler)/|/sky/(?:skylet|server)/"
    r"| -m (?:ray|sky|envfleet)(?:[. ]|$)|/envfleet (?:node|balancer|dashboard)\b"
)


@dataclass(frozen=True)
class Owner:
    """A process that holds a listening socket: the start of its command line, and the Unix time at which it began."""

    command: str
    started: float


@dataclass(frozen=True)
class Rules:
    """Decides each connection. Pure.

    On a machine that is not the user's own, only the loopback services begun after `services_since` are the
    environment's. `cluster_ports` and `cluster_hosts` are those of the Ray or SkyPilot cluster that the node is in.
    """

    node_ports: frozenset[int] = frozenset()
    resolvers: frozenset[str] = frozenset()
    services_since: float | None = None
    cluster_ports: frozenset[int] = frozenset()
    cluster_hosts: frozenset[str] = frozenset()

    def is_dns(self, host: str, port: int) -> bool:
        """Whether this is one of the node's resolvers, which may be on its loopback or link-local."""
        return port == DNS_PORT and host in self.resolvers

    def allows_loopback(self, port: int, owners: list[Owner]) -> bool:
        """Whether a box may reach this port of the node's loopback. `owners` is empty if none can be seen."""
        if port in self.node_ports:
            return True
        if port in _JOB_PORTS or any(_INFRASTRUCTURE.search(owner.command) for owner in owners):
            return False
        if self.services_since is not None:
            return any(owner.started >= self.services_since for owner in owners)
        return bool(owners) or port not in self.cluster_ports

    def allows_address(self, host: str, port: int, is_the_node: bool) -> bool:
        """Whether a box may reach this port of an address that is not loopback."""
        address = ipaddress.IPv4Address(host)
        is_special = address.is_multicast or address.is_reserved or host.startswith("0.")
        if address.is_link_local or is_special or host in _METADATA:
            return False
        if is_the_node or host in self.cluster_hosts or (not address.is_global and port in self.cluster_ports):
            return port in self.node_ports
        return True


class Access:
    """Applies `Rules` to what this machine has at the moment of each connection."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._sockets = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.SOCK_DIAG)
        self._looking = asyncio.Lock()

    async def destination(self, protocol: int, host: str, port: int) -> str | None:
        """The address at which the node reaches what a box asked for, or None if the box may not."""
        if self.rules.is_dns(host, port):
            return host
        if not host.startswith("127."):
            is_the_node = any(each.address == host for device in psutil.net_if_addrs().values() for each in device)
            return host if self.rules.allows_address(host, port, is_the_node) else None
        listeners = self.listeners(protocol, port)
        owners: list[Owner] = []
        for listener in listeners:
            async with self._looking:  # So that many connections to a new service share one search.
                owners += await asyncio.to_thread(_owners, listener.inode)
        if not self.rules.allows_loopback(port, owners):
            return None
        # A box's `localhost` comes here as IPv4, and a service may have taken that name as IPv6.
        addresses = {listener.address for listener in listeners}
        return "::1" if addresses & {"::", "::1"} and not addresses & {host, "0.0.0.0"} else host

    def listeners(self, protocol: int, port: int) -> list[netlink.Listener]:
        """The node's sockets that wait on this port."""
        return netlink.listeners(self._sockets, protocol, port)

    def close(self) -> None:
        """Let go of its socket."""
        self._sockets.close()


def rules_here(node_ports: list[int], services_since: float | None) -> Rules:
    """The rules for this machine, from its resolvers and from the cluster that it is part of."""
    ports: set[int] = set()
    for process in psutil.process_iter(["cmdline"]):
        for word in process.info["cmdline"] or []:
            if found := re.fullmatch(r"--gcs-address=.*:(\d+)", word):
                ports |= {int(found[1]), *_JOB_PORTS, *_RAY_PORTS}
    hosts = os.environ.get("SKYPILOT_NODE_IPS", "").split() if services_since is not None else []
    return Rules(frozenset(node_ports), frozenset(resolvers()), services_since, frozenset(ports), frozenset(hosts))


def resolvers() -> list[str]:
    """The node's name servers. The C library asks loopback if there are none."""
    with contextlib.suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        if found := re.findall(r"(?m)^nameserver\s+([^\s#;]+)", file.read()):
            return found
    return ["127.0.0.1"]


@functools.lru_cache(maxsize=4096)
def _owners(inode: int) -> list[Owner]:
    owners = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if _holds(pid, f"socket:[{inode}]"):
                process = psutil.Process(pid)
                owners.append(Owner(" ".join(process.cmdline()[:5]), process.create_time()))
    return owners


def _holds(pid: int, name: str) -> bool:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") == name:
                return True
    return False
