"""`envfleet status`."""

import asyncio
import json
import sys
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from envfleet.cli.launching import say
from envfleet.cli.text import counted, dollars, harmless, table
from envfleet.controller import store
from envfleet.controller.record import FleetRecord, load
from envfleet.entry import connect
from envfleet.errors import FleetError, LaunchError, SpecError

ANSWER_WITHIN = 30.0
_BAR = 20


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a fleet's name or address; without it, list them all")
    parser.add_argument("--json", action="store_true", help="with --watch, one line each time")
    parser.add_argument("--watch", action="store_true", help="show it again every second, until Ctrl-C")


def main(args: Namespace) -> None:
    if args.name:
        asyncio.run(_show(args.name, args.json, args.watch))
    elif args.watch:
        raise SpecError("--watch needs a fleet's name.", hint=f"Running: {', '.join(store.names()) or 'none'}.")
    else:
        _list(args.json)


async def _show(name: str, as_json: bool, watch: bool) -> None:
    async with connect(name) as fleet:
        before: tuple[float, dict[str, int]] | None = None
        while True:
            try:
                status = await asyncio.wait_for(fleet.status(), ANSWER_WITHIN)
            except TimeoutError:
                raise LaunchError(f"{fleet.url} did not answer within {ANSWER_WITHIN:g}s.") from None
            now = (time.monotonic(), {node["id"]: node["opened"] for node in status["nodes"]})
            record = load(name) if store.exists(name) else None
            if as_json:
                print(json.dumps(status, indent=None if watch else 2), flush=True)
            else:
                lines = _describe(status, _rate(before, now)) + _remarks(record)
                clear = "\x1b[H\x1b[2J" if watch and sys.stdout.isatty() else ""
                print(clear + harmless("\n".join(lines)), end="\n\n" if watch else "\n", flush=True)
            if not watch:
                return
            before = now
            await asyncio.sleep(1)


def _rate(before: tuple[float, dict[str, int]] | None, now: tuple[float, dict[str, int]]) -> float | None:
    if before is None:
        return None
    return sum(max(0, opened - before[1].get(node, opened)) for node, opened in now[1].items()) / (now[0] - before[0])


def _describe(status: dict[str, Any], rate: float | None) -> list[str]:
    load_ = f"{status['busy']} of {counted(status['slots'], 'slot')} busy, {status['waiting']} waiting"
    pace = "" if rate is None else f", {rate:,.1f} rollouts a second"
    rows: list[tuple[object, ...]] = [
        (node["id"], node["state"], _bar(node), node["opened"], _sandbox(node["sandbox"]), node["url"])
        for node in status["nodes"]
    ]
    rows += [(node["id"], node["stage"], "", "", "", "") for node in status.get("launching", [])]
    titles = ("NODE", "STATE", "BUSY", "ROLLOUTS", "SANDBOX", "ADDRESS")
    cost = status.get("cost") or {}
    notes = [f"{node['id']}: {node['error']}" for node in status["nodes"] if node["error"]]
    notes += dict.fromkeys(note for node in status["nodes"] for note in node["notes"])
    reasons = (node["sandbox"].get("reason") for node in status["nodes"])
    notes += [f"Sandbox: {reason}" for reason in dict.fromkeys(reasons) if reason]
    notes += [f"Fewer nodes than wanted: {status['shortfall']}."] if status.get("shortfall") else []
    notes += status.get("warnings", [])[-3:]
    if cost.get("spent_usd"):
        budget = f" of {dollars(cost['budget_usd'])}" if cost["budget_usd"] else ""
        notes.append(f"About {dollars(cost['spent_usd'])}{budget} spent, at {dollars(cost['hourly_usd'])} an hour.")
    return [
        f"Fleet {status['name']} at {status['url']}: {load_}{pace}",
        "",
        table(titles, rows),
        *[""][: len(notes)],
        *notes,
    ]


def _bar(node: dict[str, Any]) -> str:
    width = min(_BAR, node["slots"])
    filled = min(width, -(-node["busy"] * width // max(1, node["slots"])))
    return f"{'#' * filled}{'.' * (width - filled)} {node['busy']}/{node['slots']}".lstrip()


def _sandbox(sandbox: dict[str, Any]) -> str:
    if not sandbox:
        return ""
    return "none" if not sandbox["namespaces"] else "namespaces" if sandbox["network"] else "namespaces, no network"


def _remarks(record: FleetRecord | None) -> list[str]:
    if record and not record.live:
        return [record.cause().message]
    if record and not record.controlled:
        return ["Its controller is not running, so nothing is replaced or extended. `envfleet up` starts another."]
    return []


def _list(as_json: bool) -> None:
    fleets, known = [], set()
    for name in store.names():
        try:
            record = load(name)
        except FleetError as error:
            say(f"warning: {error}")
            continue
        if record:
            fleets.append(_brief(record))
            known |= {name, *(str(value) for node in record.nodes for value in node.machine.handle.values())}
    if not as_json:
        rows = [(f["name"], f["provider"], f["state"], f["nodes"], dollars(f["spent_usd"]), f["url"]) for f in fleets]
        titles = ("NAME", "PROVIDER", "STATE", "NODES", "SPENT", "ADDRESS")
        print(table(titles, rows) if rows else "No fleet is running.", flush=True)
    strays = _strays(known)
    if as_json:
        print(json.dumps({"fleets": fleets, "strays": strays}, indent=2))
    elif strays:
        print("\nMachines that envfleet launched and that have no record here:", *strays, sep="\n  ")


def _brief(record: FleetRecord) -> dict[str, Any]:
    return {
        "name": record.name,
        "provider": record.keys["provider"],
        "state": record.phase if record.controlled else "no controller",
        "nodes": len(record.nodes),
        "spent_usd": record.cost(time.time())["spent_usd"],
        "url": record.url,
    }


def _strays(known: set[str]) -> list[str] | None:
    """None if SkyPilot could not be asked, which is not the same as finding nothing."""
    from envfleet.controller.providers.skypilot import strays

    try:
        return asyncio.run(strays(known))
    except FleetError as error:
        say(f"warning: could not look for stray machines. {error}")
        return None
