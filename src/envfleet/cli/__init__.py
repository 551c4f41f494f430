"""The `envfleet` command. Each subcommand is a module here, imported only when it is chosen."""

import argparse
import difflib
import importlib
import os
import sys
from typing import NoReturn

from envfleet.errors import FleetError, SpecError
from envfleet.version import __version__

COMMANDS = {
    "init": "write a starter environment",
    "check": "validate a spec and try one rollout locally",
    "plan": "show priced offers before renting anything",
    "run": "start a fleet, play every task, write the results and stop it",
    "up": "start a fleet that outlives this command, or update a running one",
    "down": "remove a fleet and check that its machines are gone",
    "status": "show one fleet, or list them all",
    "logs": "print the logs of a fleet, a node or a rollout",
    "dashboard": "open a fleet's live page",
    "token": "print a bearer token, or the certificate authority",
    "scale": "resize a running fleet",
    "cost": "estimate what a fleet has spent",
    "render": "print the SkyPilot YAML for a spec",
    "dataset": "turn a dataset into SkyRL's Parquet files",
    "node": "run a node agent on this machine",
    "balancer": "run a balancer in front of nodes",
}


def main(argv: list[str] | None = None) -> NoReturn:
    try:
        code = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    except (FleetError, OSError) as error:
        if os.environ.get("ENVFLEET_DEBUG"):
            raise
        parts = (error.message, error.hint) if isinstance(error, FleetError) else (str(error),)
        print("error:", "\n".join(filter(None, parts)), file=sys.stderr)
        code = 2 if isinstance(error, SpecError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        code = 130
    sys.exit(code)


def _run(argv: list[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        _without_command(argv)
    command = importlib.import_module(f"envfleet.cli.{argv[0]}")
    summary = COMMANDS[argv[0]]
    parser = argparse.ArgumentParser(f"envfleet {argv[0]}", description=f"{summary[0].upper()}{summary[1:]}.")
    command.arguments(parser)
    return command.main(parser.parse_args(argv[1:])) or 0


def _without_command(argv: list[str]) -> NoReturn:
    listing = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "envfleet",
        usage="envfleet COMMAND [options]",
        description=f"Run reinforcement-learning environments on a fleet of machines.\n\ncommands:\n{listing}",
        epilog="`envfleet COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"envfleet {__version__}")
    if not argv or argv[0] == "help":
        parser.print_help()
        parser.exit(0 if argv else 2)
    parser.parse_known_args(argv[:1])
    near = difflib.get_close_matches(argv[0], COMMANDS, 1)
    parser.error(f"there is no command {argv[0]!r}. " + (f"Did you mean {near[0]!r}?" if near else "See --help."))
