"""Folders that change at random, and a reading of them that shares nothing with the product's."""

import contextlib
import os
import stat
from collections import defaultdict
from pathlib import Path

from envfleet.wire.entries import CHUNK

NAMES = ["a", "b", "c", "a.b", "new\nline", os.fsdecode(b"\xff")]


def read(top):
    """Each entry's mode, time, content, attributes and other names, by its path."""
    found, names = {}, defaultdict(list)
    for path in [Path(top), *(Path(folder, name) for folder, inner, files in os.walk(top) for name in inner + files)]:
        details, name = path.lstat(), str(path.relative_to(top))
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        attributes = {key: os.getxattr(path, key) for key in os.listxattr(path, follow_symlinks=False)}
        names[details.st_ino].append(name)
        found[name] = details.st_mode, details.st_mtime_ns, content, attributes, names[details.st_ino]
    for same_file in names.values():
        same_file.sort()
    return found


def change(top, chance):
    """Do one of the things that a command might. Many fail, as for want of a folder, which is no change."""
    existing = [Path(folder, name) for folder, inner, files in os.walk(top) for name in sorted(inner + files)]
    folders = [top, *(path for path in sorted(existing) if stat.S_ISDIR(path.lstat().st_mode))]
    old, new = chance.choice(sorted(existing) or [top / "a"]), chance.choice(folders) / chance.choice(NAMES)

    def write(path, mode, offset=0):
        if path.is_symlink() or path.is_fifo():
            return
        with open(path, mode) as file:
            file.seek(offset)
            file.write(chance.randbytes(chance.choice([1, 1, 100, 100, 100, CHUNK])))

    def write_and_hide_it():
        before = old.lstat()
        write(old, "r+b")
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)

    def write_through_a_passing_link():
        os.link(old, top / "passing", follow_symlinks=False)
        write(top / "passing", "ab")
        os.unlink(top / "passing")

    def swap():
        os.rename(old, top / "swapped")
        os.mkdir(old)
        os.rename(top / "swapped", old / "a")

    changes = [
        *[lambda: write(new, "wb"), new.mkdir] * 3,
        lambda: write(old, "ab"),
        lambda: write(old, "r+b", offset=2 * CHUNK + 5),
        lambda: old.is_symlink() or os.truncate(old, chance.choice([0, 3 * CHUNK])),
        lambda: old.is_symlink() or os.chmod(old, chance.choice([0o700, 0o755, 0o1777, 0o4711])),
        lambda: os.utime(old, ns=(0, chance.randrange(10**18)), follow_symlinks=False),
        lambda: os.setxattr(old, "user.note", chance.randbytes(3), follow_symlinks=False),
        lambda: os.symlink(chance.choice(["a", "nowhere", "/no/where"]), new),
        lambda: os.link(old, new, follow_symlinks=False),
        lambda: os.mkfifo(new),
        lambda: os.rename(old, new),
        old.unlink,
        old.rmdir,
        write_and_hide_it,
        write_through_a_passing_link,
        swap,
    ]
    with contextlib.suppress(OSError):
        chance.choice(changes)()
