"""Closing a fleet when its program ends."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit handler must be registered first, to run after ours.
import threading
from collections.abc import Callable


def at_exit(still_open: Callable[[], bool], close: Callable[[], object]) -> None:
    """Arrange for `close` to be called at exit, once every thread that might still use the fleet has ended."""

    def finish() -> None:
        if still_open():
            for thread in filter(_is_worker, threading.enumerate()):
                thread.join()
            close()

    # Teardown uses thread pools, which refuse work by the time plain `atexit` handlers run.
    getattr(threading, "_register_atexit", atexit.register)(finish)


def _is_worker(thread: threading.Thread) -> bool:
    pooled = getattr(getattr(thread, "_target", None), "__module__", "").startswith("concurrent.futures")
    return not (thread.daemon or pooled or thread is threading.current_thread())
