"""`envfleet scale`."""

import asyncio
from argparse import ArgumentParser, Namespace

from envfleet.cli.launching import progress, yes_argument
from envfleet.cli.up import agree_to_grow, announce
from envfleet.controller.control import Control
from envfleet.controller.record import STAYING, require
from envfleet.errors import SpecError
from envfleet.spec import MAX_NODES, Nodes


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("nodes", type=int, metavar="N", help="the fleet keeps this size until the next scale or up")
    yes_argument(parser)


def main(args: Namespace) -> int:
    if not 0 <= args.nodes <= MAX_NODES:
        raise SpecError(f"A fleet cannot have {args.nodes} nodes.", hint=f"Give 0 to {MAX_NODES}.")
    record = require(args.name)
    if record.spec.provider == "attach":
        raise SpecError("An attached fleet cannot add or remove machines.", hint="Change `addresses` in its spec.")
    if args.nodes > len(record.within(*STAYING)):
        agree_to_grow(record, record.spec.model_copy(update={"nodes": Nodes(min=args.nodes, max=args.nodes)}), args.yes)
    record = asyncio.run(Control(args.name, progress()).scale(args.nodes))
    announce(record)
    return 1 if record.shortfall else 0
