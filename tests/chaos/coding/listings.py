"""A box's files as its own `find` and `md5sum` see them, so that no code of envfleet's judges its own work."""

from collections import defaultdict
from dataclasses import dataclass

from chaos.coding.programs import WHEEL

SHELL = "the shell's folder and variables"


def command(folders):
    """A shell line that prints what `parse` reads. `folders` are words of the shell."""
    return (
        "printf 'shell\\t%s\\n' \"$PWD $SCRATCH $STARTED\"; "
        f"find {folders} -xdev -printf 'entry\\t%p\\t%y\\t%m %U:%G %T@ %l\\t%i\\t%C@\\n'; "
        f"find {folders} -xdev -type f -exec md5sum {{}} +"
    )


@dataclass(frozen=True)
class Listing:
    """By path: each entry's kind, mode, owner, time, link and content, and the other names of a file.

    `made` is the ctime of a file that no step touches. No program can set that, so it changes just when the box does.
    """

    entries: dict
    made: str

    def differences(self, later):
        """Both descriptions of each entry that is not the same in a later listing."""
        pairs = {path: (self.entries.get(path), later.entries.get(path)) for path in self.entries | later.entries}
        return {path: (before, after) for path, (before, after) in pairs.items() if before != after}


def parse(text):
    """Raises ValueError if the text is no listing."""
    entries, names, made = defaultdict(list), defaultdict(list), None
    for line in text.splitlines():
        match line.split("\t"):
            case ["shell", state]:
                entries[SHELL].append(state)
            case ["entry", path, kind, about, inode, changed]:
                entries[path] += [kind, about]
                if kind == "f":
                    names[inode].append(path)
                if path.endswith(f"/{WHEEL}"):
                    made = changed
            case _:
                content, path = line.split("  ", 1)
                entries[path].append(content)
    for paths in names.values():
        for path in paths:
            entries[path] += sorted(set(paths) - {path})
    if made is None:
        raise ValueError(f"The listing lacks {WHEEL}.")
    return Listing(dict(entries), made)
