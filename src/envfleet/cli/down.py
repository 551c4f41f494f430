"""`envfleet down`."""

import asyncio
import os
from argparse import ArgumentParser, Namespace

from envfleet.cli.launching import say, say_cost
from envfleet.cli.text import counted
from envfleet.controller import store
from envfleet.controller.control import Control
from envfleet.controller.record import load
from envfleet.specfile import load_spec


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the fleet's name, or its spec")
    parser.add_argument("--forget", action="store_true", help="drop the record even of machines not seen to be gone")


def main(args: Namespace) -> None:
    name = args.name if store.exists(args.name) or not os.path.isfile(args.name) else load_spec(args.name).name
    if (record := load(name)) and record.rents:
        say(f"Removing {counted(len(record.nodes), 'machine')}.")
    if asyncio.run(Control(name).down(forget=args.forget)):
        print(f"Fleet {name} is down.")
        say_cost(name)
    else:
        others = f" Running: {', '.join(store.names())}." if store.names() else ""
        print(f"No fleet named {name} is running.{others}")
