"""`envfleet node`."""

import asyncio
import logging
import socket
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import uvloop

from envfleet import auth
from envfleet.cli.balancer import listening_arguments
from envfleet.errors import LaunchError, SpecError
from envfleet.guest.sandbox import NOBODY
from envfleet.node import app as node
from envfleet.node.agent import Agent
from envfleet.node.lifetime import Life
from envfleet.spec import RENTED_LIMITS, Spec
from envfleet.specfile import load_spec
from envfleet.wire.access import application
from envfleet.wire.serving import Address, listening, prepare_process

_log = logging.getLogger(__name__)


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the fleet's spec")
    parser.add_argument("--id", help="default: the machine's name and a random suffix")
    parser.add_argument("--env", type=Path, metavar="FOLDER", help="in place of the spec's env")
    parser.add_argument("--servers", type=int, metavar="K", help="in place of the spec's servers_per_node")
    parser.add_argument("--dir", type=Path, help="where workspaces go; default: a temporary folder")
    parser.add_argument("--deadline", type=float, metavar="UNIX", help="end at this time unless it is extended")
    parser.add_argument("--rented", action="store_true", help="the fleet made this machine: limit its life and network")
    parser.add_argument("--spot", choices=["aws", "gcp", "azure"], help="drain on this cloud's preemption notice")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="URL", help="also run a balancer, over this node and that one"
    )
    listening_arguments(parser)


def main(args: Namespace) -> None:
    secret = auth.secret_from_environment()
    if args.servers is not None and not 1 <= args.servers <= 4096:
        raise SpecError(f"--servers is {args.servers}.", hint="Give 1 to 4096.")
    prepare_process()
    with node.scratch(args.dir) as directory:
        uvloop.run(_serve(args, secret, directory))


def _spec(args: Namespace) -> Spec:
    spec = load_spec(args.file)
    changes = {"env": args.env and args.env.resolve(), "servers_per_node": args.servers}
    if args.rented:
        changes |= {name: getattr(spec, name) or default for name, default in RENTED_LIMITS.items()}
    return spec.model_copy(update={name: value for name, value in changes.items() if value})


async def _serve(args: Namespace, secret: str, directory: Path) -> None:
    agent = Agent(args.id or f"{socket.gethostname()}-{auth.new_secret()[:4].lower()}", directory)
    life, app, hub = Life(agent, partial(_spec, args), directory, args.deadline), application(secret), None
    node.mount(app, agent)
    node.watch(life, args.owner, args.spot)
    if args.rented:
        from envfleet.node.firewall import protect

        _log.info("Link-local addresses are %s for rollouts.", "blocked" if protect(NOBODY) else "NOT blocked")
    if args.peer:
        from envfleet.balancer import app as balancer
        from envfleet.balancer.router import Hub

        balancer.mount(app, hub := Hub(life.spec.name, secret))
    try:
        async with listening(app, Address(args.host, args.port, args.port_file, args.public_host), secret) as url:
            _log.info("Node %s listens at %s.", agent.id, url)
            if hub is not None:
                hub.url = url
                hub.configure([("", peer) for peer in (url, *args.peer)])
            await life.run()
            await asyncio.sleep(0.05)  # For the last replies to leave.
    finally:
        if hub is not None:
            await hub.close()
    if life.failure is not None:
        raise LaunchError(life.failure.message, hint=life.failure.hint)
