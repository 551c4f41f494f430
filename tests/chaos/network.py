"""A private network: this process in a new network namespace, with a bridge to one more namespace for each host."""

import contextlib
import ctypes
import os
import subprocess
import sys

PORT = 7000
_CLONE_NEWNET = 0x40000000


class Host:
    """A network namespace with one address, at which one server listens."""

    port = PORT

    def __init__(self, name, address, holder=None):
        """`holder` is the process that keeps the namespace in being. Without one, this is the run's own namespace."""
        self.name, self.address, self.holder = name, address, holder
        self.url = f"https://{address}:{PORT}"
        self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"] if holder else []

    def run(self, command, text=None):
        arguments = [*self.enter, *command.split()]
        return subprocess.run(arguments, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout

    def cut_connections_to(self, address):
        """Abort this host's connections to the server at an address, and say how many there were."""
        return len(self.run(f"ss --kill --tcp --no-header state established dst {address}:{PORT}").splitlines())

    @contextlib.contextmanager
    def filtering(self, incoming="", outgoing=""):
        """Apply an nftables rule to the packets that reach this host, and one to those that leave it."""
        table = f"""
            table ip chaos {{
                chain incoming {{ type filter hook input priority 0; {incoming}
                }}
                chain outgoing {{ type filter hook output priority 0; {outgoing}
                }}
            }}
        """
        self.run("nft --file -", table)
        try:
            yield
        finally:
            self.run("nft delete table ip chaos")


class Network:
    """The run's hosts. `home` is the one with the trainer, the controller and the first balancer."""

    def __init__(self):
        """Moves this process to a new namespace, so no fault can touch other traffic. Call it before any thread."""
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            sys.exit(f"Cannot make a network namespace ({os.strerror(ctypes.get_errno())}). Run this as root.")
        self.home = Host("home", "10.0.0.1")
        self.hosts = []
        self.home.run("ip link set lo up")
        self.home.run("ip link add name lan address 02:00:00:00:00:01 type bridge")
        self.home.run(f"ip address add {self.home.address}/24 dev lan")
        self.home.run("ip link set lan up")

    def add_host(self, name):
        # The namespace has no name and lasts as long as its holder, which ends when our end of its input closes.
        command = ["unshare", "--net", "sh", "-c", "echo; read _"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not holder.stdout.readline():
            sys.exit(f"Cannot make a network namespace for {name}.")
        host = Host(name, f"10.0.0.{len(self.hosts) + 2}", holder)
        self.hosts.append(host)
        self.home.run(f"ip link add name {name} type veth peer name uplink netns {holder.pid}")
        self.home.run(f"ip link set {name} master lan up")
        host.run("ip link set lo up")
        host.run(f"ip address add {host.address}/24 dev uplink")
        host.run("ip link set uplink up")
        return host
