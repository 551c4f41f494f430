"""Finds an environment's code that goes on between requests, in threads or in the event loop."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from envfleet.guest.state.own_code import OwnCode, functions_in


def running(code: OwnCode, loop: asyncio.AbstractEventLoop | None) -> dict[object, str]:
    """Each thread, task and timer that runs or will run the environment's own code, with words for it."""
    found: dict[object, str] = {}
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (name := _run_by(thread, frames.get(thread.ident or 0), code)):
            found[thread] = f"a thread that runs `{name}`"
    if loop is None:
        return found
    for task in asyncio.all_tasks(loop):
        if own := [frame for frame in _awaiting(task.get_coro()) if code.has_globals(frame.f_globals)]:
            found[task] = f"an asyncio task that runs `{own[0].f_code.co_qualname}`"
    for timer in loop._scheduled:  # type: ignore[attr-defined]  # asyncio has no public list of its timers.
        if not timer.cancelled() and code.is_run_by(timer._callback):
            found[timer] = f"an asyncio timer that will run `{_name_of(timer._callback)}`"
    return found


def _run_by(thread: threading.Thread, innermost: FrameType | None, code: OwnCode) -> str | None:
    if isinstance(thread, threading.Timer):
        return None if thread.finished.is_set() else _name_of(thread.function)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    for frame in reversed(frames):
        # A server's thread is in its library between requests.
        if code.has_globals(frame.f_globals) or frame.f_code.co_name == "serve_forever":
            return frame.f_code.co_qualname
    target = getattr(thread, "_target", None)  # It may not have got that far yet.
    return next((_name_of(each) for each in (target, thread.run) if code.is_run_by(each)), None)


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _name_of(target: object) -> str:
    *_, innermost = functions_in(target)
    return str(getattr(innermost, "__qualname__", type(innermost).__name__))
