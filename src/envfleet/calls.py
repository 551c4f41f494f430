"""Lets a lasting shell know that the call for which it runs a command is cancelled. Standard library only."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar


class CallInterrupted(BaseException):
    """Raised inside a call whose time is up. It is no `Exception`, so that a tool's own handlers let it through."""


class Call:
    """A request that a server works on. It is `cancelled` when it has timed out, or its rollout has ended."""

    __slots__ = ("answered", "cancelled", "threads_in_shell")

    def __init__(self) -> None:
        self.answered = self.cancelled = False
        self.threads_in_shell: set[int] = set()

    @property
    def is_stopping(self) -> bool:
        """Whether it is cancelled, and a shell has yet to stop a command of it."""
        return self.cancelled and bool(self.threads_in_shell)

    def check(self) -> None:
        """Raise `CallInterrupted` if it is cancelled."""
        if self.cancelled:
            raise CallInterrupted

    @contextlib.contextmanager
    def in_shell(self) -> Iterator[None]:
        """A block that the server does not break into, since it calls `check` itself."""
        self.threads_in_shell.add(threading.get_ident())
        try:
            self.check()
            yield
        finally:
            self.threads_in_shell.discard(threading.get_ident())
        self.check()


def under_way(*candidates: Call | None) -> Call:
    """The first of these calls that has not been answered. With none, a new one, which nothing cancels."""
    return next((call for call in candidates if call is not None and not call.answered), None) or Call()


# Tasks and `asyncio.to_thread` inherit this. Other threads that the environment starts have none.
current: ContextVar[Call | None] = ContextVar("call", default=None)
