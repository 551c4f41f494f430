"""The driver's main loop: it reads requests from standard input, and answers each in a thread of its own."""
# mypy takes the folder of recipes for the `sky` package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import threading
import traceback

import sky

from . import Refusal, catalog, clusters, plain
from .messages import Done, Envelope, Failed, Reason, Reply, Request, Stage
from .surroundings import leave_deleted_folder

_OLDEST = (0, 14, 1)
_REASONS: dict[str, Reason] = {
    "ResourcesUnavailableError": "capacity",
    "NoCloudAccessError": "credentials",
    "CloudUserIdentityError": "credentials",
    "InvalidCloudCredentials": "credentials",
}
# These outlive a killed controller: a launch that fails has no autodown yet, so it must remove itself.
_RUN_TO_THE_END = ("launch", "remove")


class Driver:
    """Answers the bridge's requests, on the descriptor `replies`."""

    def __init__(self, replies: int) -> None:
        self._replies = os.fdopen(replies, "w")
        self._writing = threading.Lock()

    def run(self) -> None:
        """Serve until standard input ends."""
        for line in sys.stdin:
            envelope: Envelope = json.loads(line)
            number, request = envelope["id"], envelope["request"]
            daemon = request["op"] not in _RUN_TO_THE_END
            threading.Thread(target=self._answer, args=(number, request), daemon=daemon).start()
        clusters.closing.set()

    def _answer(self, number: int, request: Request) -> None:
        try:
            leave_deleted_folder()
            _check_version(sky.__version__)
            self._send(Done(id=number, kind="done", result=self._dispatch(number, request)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reason = error.reason if isinstance(error, Refusal) else _REASONS.get(type(error).__name__, "launch")
            self._send(Failed(id=number, kind="failed", reason=reason, message=plain(error).strip() or repr(error)))

    def _dispatch(self, number: int, request: Request) -> object:
        if request["op"] == "prices":
            return catalog.prices(request["entries"], request["compare"])
        if request["op"] == "launch":
            return clusters.launch(request, lambda stage: self._send(Stage(id=number, kind="stage", stage=stage)))
        if request["op"] == "address":
            return clusters.address(request["cluster"], request["port"])
        if request["op"] == "job_state":
            return clusters.job_state(request["cluster"], request["job"], request["place"])
        if request["op"] == "logs":
            return clusters.logs(request["cluster"], request["job"], request["lines"])
        if request["op"] == "call_off":
            return clusters.call_off(request["cluster"], request["lock"])
        if request["op"] == "list":
            return clusters.listed(request["prefix"])
        if request["op"] == "execute":
            clusters.execute(request["cluster"], request["task"])
        elif request["op"] == "remove":
            clusters.remove(request["cluster"], request["place"])
        else:
            raise Refusal("launch", f"The driver has no request called {request['op']!r}.")
        return None

    def _send(self, reply: Reply) -> None:
        with self._writing, contextlib.suppress(ConnectionError):  # The controller may be gone.
            print(json.dumps(reply), file=self._replies, flush=True)


def _check_version(version: str) -> None:
    if tuple(int(part) for part in re.findall(r"\d+", version)[:3]) < _OLDEST:
        raise Refusal("extra", f"SkyPilot {version} is older than {'.'.join(map(str, _OLDEST))}.")
