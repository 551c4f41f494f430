"""Sees which of a folder's files any process opens, changes, links to or moves. It needs Linux's inotify."""

import asyncio
import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_OPEN, _OVERFLOW = 0x20, 0x4000
_EVENT = struct.Struct("iIII")  # The watch, what happened, a cookie, and the length of the name that follows.


class OpenedFiles:
    """Watches these files for the length of a block. Then `used` names those in use, or all if that cannot be told."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder, self._names = folder, set(names)
        self.used: set[str] = set()
        self._watched: dict[int, str] = {}
        self._events = -1

    async def __aenter__(self) -> "OpenedFiles":
        self._before = await asyncio.to_thread(self._states)
        if not self._watch():
            self.used |= self._names
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._events >= 0:
            self._read()
            asyncio.get_running_loop().remove_reader(self._events)
            os.close(self._events)
        after = await asyncio.to_thread(self._states)
        self.used |= {name for name in self._names if after[name] != self._before[name]}

    def _watch(self) -> bool:
        if sys.platform != "linux":
            return False
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events < 0:
            return False
        asyncio.get_running_loop().add_reader(self._events, self._read)
        for inner in {os.path.dirname(name) for name in self._names}:
            if (watch := libc.inotify_add_watch(self._events, bytes(self._folder / inner), _OPEN)) < 0:
                return False
            self._watched[watch] = inner
        return True

    def _read(self) -> None:
        while True:
            try:
                data, at = os.read(self._events, 2**20), 0
            except BlockingIOError:
                return
            while at < len(data):
                watch, happened, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                name = os.path.join(self._watched.get(watch, ""), os.fsdecode(data[at - length : at].rstrip(b"\0")))
                if happened & _OVERFLOW:
                    self.used |= self._names
                elif name in self._names:
                    self.used.add(name)

    def _states(self) -> dict[str, tuple[int, ...] | None]:
        return {name: _state(self._folder / name) for name in self._names}


def _state(file: Path) -> tuple[int, ...] | None:
    try:
        details = file.lstat()
    except OSError:
        return None
    return details.st_ino, details.st_nlink, details.st_mode, details.st_ctime_ns
