"""A node's networks, which are lent to its boxes."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

from envfleet.isolation.network import maker, packets
from envfleet.isolation.network.access import Access
from envfleet.isolation.network.gateway import Gateway
from envfleet.system.tasks import background

MAKER_TIMEOUT = 60
_ADDRESS_IF_NONE = "10.0.2.15"


@dataclass
class Network:
    """One network namespace, by its descriptor. It has a gateway if it has a way out."""

    namespace: int
    gateway: Gateway | None
    reusable: bool

    @property
    def trouble(self) -> OSError | None:
        """Why the node failed one of its connections, if it did."""
        return self.gateway.trouble if self.gateway else None

    async def close(self) -> None:
        """Let the kernel remove it."""
        os.close(self.namespace)
        if self.gateway is not None:
            await self.gateway.close()


class Networks:
    """Makes networks, and keeps those that a box left untouched for the next. With no `access` they have no way out.

    For an agent that is not root they belong to `user_namespace`, which whoever enters one must join first.
    """

    def __init__(self, access: Access | None, lowest_port: int = maker.LOWEST_OWN_PORT) -> None:
        self.user_namespace: int | None = None
        self._access, self._lowest_port = access, lowest_port
        self._spare: list[Network] = []
        self._maker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._asking = threading.Lock()
        self._closed = False

    async def try_out(self) -> None:
        """Raise OSError unless this machine can give a box a network."""
        if self._access is not None:
            if all(":" in resolver for resolver in self._access.rules.resolvers):
                raise OSError("the node's name servers have only IPv6 addresses")
            for protocol in (packets.TCP, packets.UDP):
                self._access.listeners(protocol, maker.RELAY_PORT)
        self.give_back(await self.take())

    async def take(self) -> Network:
        """A network in which nothing runs."""
        return self._spare.pop() if self._spare else await self.adopt(None)

    async def adopt(self, namespace: int | None) -> Network:
        """Set up the network namespace with this descriptor, which this closes, or else a new one."""

        def unwanted(_: object) -> None:
            if not making.cancelled() and making.exception() is None:
                self.give_back(making.result())

        making = background(self._make(namespace))
        try:
            return await asyncio.shield(making)
        except asyncio.CancelledError:
            making.add_done_callback(unwanted)
            raise

    def give_back(self, network: Network) -> None:
        """Take back a network in which nothing runs any more."""
        if network.reusable and not (network.gateway and network.gateway.used) and not self._closed:
            self._spare.append(network)
        else:
            background(network.close())

    async def close(self) -> None:
        """Remove the spare networks, and each other as it is given back. Safe to repeat."""
        self._closed = True
        spare, self._spare = self._spare, []
        await asyncio.gather(asyncio.to_thread(self._shut), *(network.close() for network in spare))
        if self._access is not None:
            self._access.close()

    async def _make(self, given: int | None) -> Network:
        address = "" if self._access is None else _node_address()
        request = maker.Request(address=address, lowest_port=self._lowest_port)
        try:
            reply, (namespace, *rest) = await asyncio.to_thread(self._ask, request, given)
        finally:
            if given is not None:
                os.close(given)
        gateway = None if self._access is None else Gateway(address, maker.WayOut(*rest), self._access)
        network = Network(namespace, gateway, reply["reusable"])
        try:
            if gateway is not None:
                gateway.start()
        except OSError:
            await network.close()
            raise
        return network

    def _ask(self, request: maker.Request, given: int | None) -> tuple[maker.Reply, list[int]]:
        with self._asking:
            link = self._link_to_maker()
            try:
                socket.send_fds(link, [json.dumps(request).encode()], [] if given is None else [given])
                data, made, flags, _ = socket.recv_fds(link, 4096, 8)
            except OSError:
                self._stop_maker()
                raise
            for descriptor in made:
                os.set_inheritable(descriptor, False)
            reply: maker.Reply = json.loads(data) if data else {"error": "its maker ended", "reusable": False}
            if flags & socket.MSG_CTRUNC:
                reply["error"] = "too many files are open"
            if made and not reply["error"] and os.geteuid() and self.user_namespace is None:
                self.user_namespace = os.dup(made[0])
            for descriptor in made if reply["error"] else made[:1]:
                os.close(descriptor)
            if reply["error"]:
                raise OSError(reply["error"])
            return reply, made[1:]

    def _link_to_maker(self) -> socket.socket:
        """The maker's socket. It is started if it has not been, or has died."""
        if self._closed:
            raise OSError("the node's networks are closed")
        if self._maker is not None and self._maker[0].poll() is None:
            return self._maker[1]
        self._stop_maker()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(MAKER_TIMEOUT)
        passed = [theirs.fileno(), *([] if self.user_namespace is None else [self.user_namespace])]
        command = [sys.executable, "-I", "-S", maker.__file__, *map(str, passed)]
        if os.geteuid() and self.user_namespace is None:
            command.append("new")
        with theirs:
            process = subprocess.Popen(command, env={}, stdin=subprocess.DEVNULL, pass_fds=passed, process_group=0)
        self._maker = process, ours
        return ours

    def _stop_maker(self) -> None:
        if self._maker is not None:
            (process, link), self._maker = self._maker, None
            link.close()
            process.kill()
            process.wait()

    def _shut(self) -> None:
        with self._asking:
            self._stop_maker()
            if self.user_namespace is not None:
                os.close(self.user_namespace)
                self.user_namespace = None


def _node_address() -> str:
    """A box has its node's address, so that a server which binds the machine's name works. Nothing is sent here."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect(("198.51.100.1", 9))
        if not (address := str(probe.getsockname()[0])).startswith(("127.", "0.")):
            return address
    return _ADDRESS_IF_NONE
