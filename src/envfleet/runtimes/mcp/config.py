"""Reads the list of MCP servers: benchmax's `mcp_config.yaml`, or the JSON of other MCP clients."""

import difflib
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from envfleet.errors import SpecError
from envfleet.hosted_layout import MCP_CONFIGS
from envfleet.textfile import read_text

MAX_SERVERS = 64
_FOLDER = re.compile(r"\$\{\{\s*sync_workdir\s*\}\}")
# It stands in while the text is parsed, so that no character of the real path is read as YAML.
_STAND_IN = "/envfleet-sync-workdir"
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)\}")
_KEYS = ("command", "args", "env")
_PASTED = {
    "```": "Remove the ``` lines of the Markdown that it was copied from.",
    "\xa0": "It holds no-break spaces, as text copied from a web page does. Replace them with plain ones.",
    "\n\t": "Indent with spaces, not tabs.",
}


@dataclass(frozen=True)
class Entry:
    """One server of the config: its name, its command line and its variables."""

    name: str
    command: list[str]
    env: dict[str, str]

    def placed(self, folder: Path, variables: dict[str, str]) -> "Entry":
        """A copy with the folder's path filled in, and `${NAME}` in `env` for the fleet's own envs and secrets."""
        command = [word.replace(_STAND_IN, str(folder)) for word in self.command]
        env = {
            name: _VARIABLE.sub(lambda found: variables.get(found[1], found[0]), value.replace(_STAND_IN, str(folder)))
            for name, value in self.env.items()
        }
        return Entry(self.name, command, env)


def find(folder: Path) -> Path | None:
    """The folder's config file, under any of the known names in any case, if it has one."""
    present = {path.name.lower(): path for path in folder.iterdir()}
    return next((present[name] for name in MCP_CONFIGS if name in present), None)


def parse(text: str, file: str) -> list[Entry]:
    """The enabled servers of a config's text. `file` names it in errors."""
    document = _document(_FOLDER.sub(_STAND_IN, text), file)
    top = _lowered(document) if isinstance(document, dict) else {}
    servers = top.get("mcpservers") or top.get("mcp_servers") or top.get("servers")
    if not isinstance(servers, dict):
        raise SpecError(f"{file} has no `mcpServers`.", hint="Write `mcpServers: {name: {command: ..., args: [...]}}`.")
    entries = [entry for name, fields in servers.items() if (entry := _entry(str(name), fields, file))]
    if not 0 < len(entries) <= MAX_SERVERS:
        raise SpecError(f"{file} has {len(entries)} enabled servers.", hint=f"It needs 1 to {MAX_SERVERS}.")
    return entries


def read(path: Path) -> list[Entry]:
    """The enabled servers of a config file."""
    return parse(read_text(path), path.name)


def _document(text: str, file: str) -> Any:
    """Every scalar stays text, so that `010`, `1.10` and `no` reach a command as they were written."""
    try:
        try:
            return json.loads(text, parse_int=str, parse_float=str)
        except ValueError:
            if text.lstrip().startswith(("{", "//")):  # Editors' JSON has comments, tabs and trailing commas.
                text = re.sub(r"(?m)^[ \t]*//.*$|^\t+", "", text)
            return yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = next((hint for mark, hint in _PASTED.items() if mark in text), "It must be YAML or JSON.")
        raise SpecError(f"{file}:{line}: {error.problem}.", hint=hint) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SpecError(f"{file} is not YAML or JSON: {error}.") from None


def _entry(name: str, written: Any, file: str) -> Entry | None:
    where = f"{file}: server {name!r}"
    fields = _lowered(written) if isinstance(written, dict) else {}
    if _text(fields.get("disabled"), where).lower() == "true":
        return None
    if "command" not in fields and ("url" in fields or "serverurl" in fields):
        raise SpecError(f"{where} is remote, and a fleet runs its own servers.", hint="Give a stdio `command`.")
    for key in fields.keys() - _KEYS:
        if near := difflib.get_close_matches(key, _KEYS, 1, 0.8):
            raise SpecError(f"{where} has the unknown key {key!r}.", hint=f"Did you mean {near[0]!r}?")
    command = _text(fields.get("command"), where).strip()
    args, env = (None if fields.get(key) in ("", "null", "~") else fields.get(key) for key in ("args", "env"))
    if not command or not isinstance(args or [], list) or not isinstance(env or {}, dict):
        raise SpecError(f"{where} needs `command` as text, `args` as a list and `env` as a mapping.")
    try:
        words = shlex.split(command) if args is None and " " in command and command[0] != "/" else [command]
    except ValueError as error:
        raise SpecError(f"{where}: {error} in its command.") from None
    variables = {_text(key, where): _text(value, where) for key, value in (env or {}).items()}
    if bad := [key for key in variables if not key or "=" in key]:
        raise SpecError(f"{where}: {bad[0]!r} cannot name a variable.")
    return Entry(name, words + [_text(arg, where) for arg in args or []], variables)


def _lowered(mapping: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict) or "\0" in str(value):
        raise SpecError(f"{where} has a list, a mapping or a NUL character where text should be.")
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)
