"""Settings for a process that serves many connections."""

import contextlib
import gc
import logging
import resource


def prepare_process() -> None:
    """Set up the log, raise the open-file limit and make garbage collection rare."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # Root may raise the hard limit too.
        if 0 < hard < 2**20:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2**20, 2**20))
            hard = 2**20
    for wanted in (2**20, 10240):  # macOS refuses the first.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
            break
    # Most objects here die by their reference count, and a collection walks every open rollout.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
