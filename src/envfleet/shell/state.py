"""What a lasting shell holds between commands, and the script that gives it to a new shell. Pure.

Text here is Latin-1, which stands for any bytes.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from envfleet.errors import Unsaveable
from envfleet.shell.bash import LISTING_SECONDS, MAX_LISTING
from envfleet.shell.output import Output

# By a key such as "variable PATH", the command that sets it. In changes, None stands for one that has been unset.
Settings = dict[str, str]
Changes = dict[str, str | None]

_QUOTED_LINE = r"""(?:[^\n"'\\$]++|\$'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|'[^']*+'|\\.|\$)*+"""
_COMMAND = re.compile(rf"({_QUOTED_LINE})\n", re.DOTALL)
_NAMES = {
    "variable": re.compile(r"declare -\S+ ([^=]+)"),
    "alias": re.compile(r"alias (?:-- )?([^=]+)"),
    "trap": re.compile(r"trap .* (\S+)$", re.DOTALL),
}
_LIMIT = re.compile(r"-([^px])\) (\w+)\n")  # -p cannot be set, and -x is a command's mark.
_BASHS_OWN = re.compile(
    r"__envfleet_\w*|_|BASHPID|BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|LINENO|MONOSECONDS|SOURCE|SUBSHELL)|DIRSTACK"
    r"|EPOCH(REALTIME|SECONDS)|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|S?RANDOM|SECONDS"
)
_PLAIN = re.compile(r"[\w./+@-]*", re.ASCII)
_OPTION_LISTS = ("SHELLOPTS", "BASHOPTS")  # Their values follow from the options, but they can be exported.
_READ_ONLY = ("UID", "EUID", *_OPTION_LISTS)
# A new shell's own would differ even where the old one's have not changed.
_ALWAYS_SAVED = ("folders", "umask", "variable PWD", "variable OLDPWD")
# Variables come while `declare` is still the built-in, and what changes how commands are read comes last.
_ORDER = ("folders", "arguments", "variable", "bodies", "function", "umask", "soft", "hard", "alias", "set", "shopt")
_ORDER_AT_END = ("trap", "code")
_UNSET = {"variable": "unset -v", "function": "unset -f", "alias": "unalias --", "trap": "trap -"}


class _Listing(NamedTuple):
    """The sections of a `bash.Listing`."""

    code: str
    folders: str
    descriptors: str
    arguments: str
    variables: str
    bodies: str
    functions: str
    aliases: str
    traps: str
    options: str
    umask: str
    soft_limits: str
    hard_limits: str


class SavedShell(NamedTuple):
    """A lasting shell in a snapshot. It has no `changes` if no bash runs.

    The next result is to tell if it `restarted`, and to begin with what is `unshown`. `paths` are its node's folders.
    """

    changes: Changes | None
    restarted: bool
    unshown: Output
    paths: list[str]

    def __bytes__(self) -> bytes:
        unshown = self.unshown.limit, self.unshown.kept.decode("latin-1"), self.unshown.dropped
        return json.dumps([self.changes, self.restarted, unshown, self.paths]).encode()


def read_saved(part: bytes, paths: list[str]) -> SavedShell:
    """A saved shell, with `paths` in the places of the folders that it was saved with."""
    changes, restarted, (limit, kept, dropped), old_paths = json.loads(part)
    for old, new in zip(old_paths, paths, strict=True):
        if changes and old != new:
            changes = _moved(changes, os.fsencode(old).decode("latin-1"), os.fsencode(new).decode("latin-1"))
    return SavedShell(changes, restarted, Output(limit, kept.encode("latin-1"), dropped), paths)


def changes(first: bytes | None, now: bytes | None, variables: Iterable[str] = ()) -> Changes:
    """How a shell differs from when it started, by its two listings. These `variables` count as changed."""
    before, after = _settings(first), _settings(now)
    if before["descriptors"] != after["descriptors"]:
        raise Unsaveable("its shell holds a descriptor open, as after `exec 3>file`")
    keys = {key for key, _ in before.items() ^ after.items()}
    keys.update(_ALWAYS_SAVED, (f"variable {name}" for name in variables if name.isidentifier()))
    return {key: after.get(key) for key in sorted(keys)}


def script(wanted: Changes) -> bytes:
    """The command that makes these changes to a new shell."""
    order = _ORDER + _ORDER_AT_END
    keys = sorted(wanted, key=lambda key: order.index(key.partition(" ")[0]))
    return "\n".join(_step(key, wanted[key]) for key in keys).encode("latin-1")


def check_restored(wanted: Changes, first: bytes | None, now: bytes | None) -> None:
    """Raise `Unsaveable` unless a new shell, by its listings before and after the `script`, has what was wanted."""
    expected: Mapping[str, str | None] = _settings(first) | wanted
    found = _settings(now)
    for key in sorted({*expected, *found} - {"bodies"}):  # Bash may lay a function out anew.
        if _comparable(expected.get(key)) != _comparable(found.get(key)):
            raise Unsaveable(f"its shell's {key:.100} could not be set again")


def _settings(listing: bytes | None) -> Settings:
    if listing is None:
        raise Unsaveable(f"its shell did not list its state in {LISTING_SECONDS}s and {MAX_LISTING >> 20} MiB")
    sections = listing.decode("latin-1").split("\0")[-len(_Listing._fields) :]
    if len(sections) < len(_Listing._fields):
        raise _unreadable()
    listed = _Listing(*sections)
    if not listed.folders:
        raise Unsaveable("its shell is in a folder that has been removed or moved")
    folder, *stack = listed.folders.removesuffix("\n").split("\n")
    pushes = [f"builtin pushd -n -- {each}" for each in reversed(stack)]
    settings = {
        "code": f"__envfleet_failure={listed.code}",
        "folders": "; ".join([f"builtin cd -- {folder}", *pushes]),
        "descriptors": listed.descriptors,
        "arguments": f"builtin {listed.arguments}",
        "bodies": listed.bodies,
        "umask": f"builtin {listed.umask}",
    }
    for name, line in _commands("variable", listed.variables).items():
        if not _BASHS_OWN.fullmatch(name):
            settings[f"variable {name}"] = line.partition("=")[0] if name in _OPTION_LISTS else line
    for kind, text in (("alias", listed.aliases), ("trap", listed.traps)):
        settings |= {f"{kind} {name}": f"builtin {line}" for name, line in _commands(kind, text).items()}
    for line in filter(None, listed.functions.split("\n")):
        settings[f"function {line.rpartition(' ')[2]}"] = f"builtin {line}"
    for line in listed.options.splitlines():
        kind = "set" if line.startswith("set ") else "shopt"
        settings[f"{kind} {line.rpartition(' ')[2]}"] = f"builtin {line}"
    for kind, flag, text in (("soft", "-S", listed.soft_limits), ("hard", "-H", listed.hard_limits)):
        for name, value in _LIMIT.findall(text):
            settings[f"{kind} limit -{name}"] = f"builtin ulimit {flag} -{name} {value}"
    return settings


def _commands(kind: str, text: str) -> dict[str, str]:
    """The commands of a section, by the names that they set. A quoted value may span lines."""
    commands, place = {}, 0
    while place < len(text):
        if not (command := _COMMAND.match(text, place)) or not (name := _NAMES[kind].match(command[1])):
            raise _unreadable()
        commands[name[1]], place = command[1], command.end()
    return commands


def _step(key: str, line: str | None) -> str:
    kind, _, name = key.partition(" ")
    if line is None:
        return f"builtin {_UNSET.get(kind, ':')} '{name}'"
    if kind == "bodies":  # They may be written with extended patterns.
        return f"builtin shopt -s extglob\n{line}\nbuiltin shopt -u extglob"
    if kind == "variable":
        return line.partition("=")[0] if name in _READ_ONLY else f"builtin unset -v {name}\n{line}"
    return line


def _comparable(line: str | None) -> object:
    """An associative array is listed in an order that depends on how it was filled."""
    return sorted(line) if line is not None and line.startswith("declare -A") else line


def _moved(changes: Changes, old: str, new: str) -> Changes:
    """The changes with one path in place of another. What the two begin with stays as bash has quoted it."""
    shared = len(os.path.commonpath([old, new]))
    pattern = re.compile(f"({_however_quoted(old[:shared])}){_however_quoted(old[shared:])}")

    def replace(found: re.Match[str]) -> str:
        if not _PLAIN.fullmatch(old[shared:] + new[shared:]):
            raise Unsaveable("its shell holds a path of its old node, which needs quoting and cannot be replaced")
        return found[1] + new[shared:]

    return {key: line and pattern.sub(replace, line) for key, line in changes.items()}


def _however_quoted(text: str) -> str:
    """A pattern for text in which bash may have escaped any character, or written it in octal."""
    spellings = ((each, f"\\{each}", f"'\\{each}'", f"\\{ord(each):03o}") for each in text)
    return "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in spellings)


def _unreadable() -> Unsaveable:
    return Unsaveable("its shell's list of its state cannot be read")
