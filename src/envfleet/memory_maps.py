"""Finds the files that processes can write to through memory, which changes none of their times and tells no watch."""

import re
import sys
from collections.abc import Iterable

ANY = b"/".hex()  # No file has this name. It stands for all, where a process's maps cannot be read.
_SHARED_AND_WRITABLE = re.compile(rb" .w.s .*/(.*)")


def written_names(pids: Iterable[int | str]) -> list[str]:
    """Those files' names without their folders, in hexadecimal. A pid may be "self"."""
    if sys.platform != "linux":
        return [ANY]
    names: set[bytes] = set()
    for pid in pids:
        try:
            with open(f"/proc/{pid}/maps", "rb") as file:
                names.update(_SHARED_AND_WRITABLE.findall(file.read()))
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError:  # Only root may look at a process that a fork server made and that has run no program.
            return [ANY]
    names |= {name.replace(rb"\012", b"\n") for name in names}  # The kernel writes a line break so.
    return [name.hex() for name in names]


class MappedFiles:
    """The names that `written_names` gave, as bytes."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = frozenset(names)

    def __contains__(self, name: object) -> bool:
        return ANY in self._names or (isinstance(name, bytes) and name.hex() in self._names)

    def __bool__(self) -> bool:
        return bool(self._names)
