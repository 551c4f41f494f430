"""The users of an image box, as its own /etc/passwd and /etc/group name them. Pure."""

from typing import NamedTuple

from envfleet.errors import SpecError


class User(NamedTuple):
    """Whom a process runs as, by the ids inside its box."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


ROOT = User(0, 0, (), "/root")


def find(name: str, passwd: str, group: str, id_count: int) -> User:
    """The user that Docker's `user[:group]` names. A number needs no entry. Raises SpecError for a name with none."""
    user, _, wanted_group = name.partition(":")
    user, groups = user or "0", _entries(group, fields=4, numbers=slice(2, 3))
    entries = _entries(passwd, fields=6, numbers=slice(2, 4))
    if entry := next((each for each in entries if user == each[2 if _is_id(user) else 0]), None):
        others = tuple(int(each[2]) for each in groups if entry[0] in each[3].split(","))
        found = User(int(entry[2]), int(entry[3]), others, entry[5] or "/")
    elif user in ("0", "root"):
        found = ROOT
    elif _is_id(user):
        found = User(int(user), 0, (), "/")
    else:
        raise SpecError(f"The box has no user {user[:100]!r}.", hint="Name one from its /etc/passwd, or give a number.")
    if wanted_group:
        ids = {"root": "0"} | {each[0]: each[2] for each in groups}
        if not _is_id(gid := ids.get(wanted_group, wanted_group)):
            raise SpecError(f"The box has no group {gid[:100]!r}.", hint="Name one from its /etc/group, or a number.")
        found = found._replace(gid=int(gid), groups=())
    if max(found.uid, found.gid) >= id_count:
        raise SpecError(f"The user {name[:100]!r} has an id over {id_count - 1:,}, the highest that a box has here.")
    return found._replace(groups=tuple(each for each in found.groups if each < id_count))


def _entries(text: str, fields: int, numbers: slice) -> list[list[str]]:
    lines = (line.split(":") for line in text.splitlines())
    return [line for line in lines if len(line) >= fields and all(map(_is_id, line[numbers]))]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10
