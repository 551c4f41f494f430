"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")
_tasks: set[asyncio.Task[Any]] = set()


def background(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task and keep it alive until it ends, since the event loop holds only a weak reference."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task
