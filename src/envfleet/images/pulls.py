"""Pulling an image from its registry, or from that one's mirror."""

import asyncio
import base64
import contextlib
import hashlib
import logging
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from envfleet import spec
from envfleet.errors import SpecError
from envfleet.images import config_files, credentials
from envfleet.images.jobs import JailContents, Job, Process, failure, node_failure
from envfleet.images.storage import Storage
from envfleet.system import tree

STALL_TIMEOUT = 120.0
CHECK_TIMEOUT = 20.0
RETRY_DELAYS = (1.0, 3.0, 9.0, 27.0)
_POLL_SECONDS = 1.0
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_DISK_FULL = "the node's disk is full"
_STALLED = "nothing arrived"
# The last is for a layer that was evicted just as the pull counted on it.
_TRANSIENT = re.compile(
    r"(?i)too ?many ?requests|(?:status|code)\D{0,20}(?:429|5\d\d)\b|timeout|timed out|connection reset|\bEOF\b"
    rf"|server misbehaving|stream error|{_STALLED}|layer not known"
)
_NO_LOGIN = re.compile(r"(?i)unauthorized|denied|authentication required|invalid username")
_UNKNOWN = re.compile(r"(?i)manifest unknown|name unknown")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pull:
    """The pull of the reference `key`, to be stored under `name`. `progress` is told how far it is."""

    key: str
    name: str
    images: spec.Images
    storage: Storage
    progress: Callable[[str], None]

    async def is_current(self, job: Job, image_id: str) -> bool:
        """Whether the stored image will do: its tag still means it, or the registry cannot be asked."""
        if "@" in self.key:
            return True
        self.progress("checking its tag")
        command = ["skopeo", "inspect", "--raw", "--config", f"docker://{self.key}"]
        async with job.start(command, self._jail_contents(output=f"{config_files.WORK}/config")) as process:
            ended = await process.has_ended(CHECK_TIMEOUT)
        if process.succeeded:
            return hashlib.sha256((job.files / "config").read_bytes()).hexdigest() == image_id
        cause = self._cause(process) if ended else f"no answer in {CHECK_TIMEOUT:g}s"
        from_registry = cause.rpartition("]): ")[2]  # What its mirror said comes before that.
        if _NO_LOGIN.search(from_registry) or _UNKNOWN.search(from_registry):
            return False
        _log.warning("The tag of %s could not be checked, so the stored image is used: %s", self.key, cause)
        return True

    async def run(self, job: Job) -> None:
        """Store the image. Raises RolloutLost."""
        delays = list(RETRY_DELAYS)
        while cause := await self._attempt(job):
            if not delays or not _TRANSIENT.search(cause):
                message = f"The image {self.key} could not be pulled: {cause}"
                if _DISK_FULL in cause or "no space left" in cause:
                    raise node_failure(message, "Give nodes a larger disk.")
                raise failure(message, _hint(cause))
            self.progress(f"will try again: {cause[-200:]}")
            await asyncio.to_thread(tree.empty, str(job.files))
            await asyncio.sleep(delays.pop(0) * random.uniform(0.75, 1.25))

    async def _attempt(self, job: Job) -> str:
        """Returns why it failed, or ""."""
        self.progress("pulling")
        target = f"containers-storage:{self.name}"
        command = ["skopeo", "--insecure-policy", "copy", "--quiet", "--remove-signatures"]
        async with job.start([*command, f"docker://{self.key}", target], self._jail_contents()) as process:
            seen, seen_at = (0, 0), time.monotonic()
            while not await process.has_ended(_POLL_SECONDS):
                if self.storage.is_full():
                    return _DISK_FULL
                if (now := await asyncio.to_thread(_measure, job, process)) != seen:
                    seen, seen_at = now, time.monotonic()
                    self.progress(f"pulling: {now[0] / 1e6:,.0f} MB downloaded")
                elif time.monotonic() - seen_at > STALL_TIMEOUT:
                    return f"{_STALLED} for {STALL_TIMEOUT:g}s"
            return "" if process.succeeded else self._cause(process)

    def _jail_contents(self, output: str = "") -> JailContents:
        address = config_files.address_of(self.key.partition("/")[0])
        if address is not None and address.is_link_local:
            raise failure(f"The image {self.key} is at a link-local address, where clouds keep a machine's secrets.")
        try:
            logins = credentials.logins()
        except SpecError as error:
            raise failure(error.message, error.hint) from None
        return JailContents(
            variables={name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ},
            readable={file: file for file in ("/etc/hosts", "/etc/nsswitch.conf") if os.path.exists(file)},
            files=config_files.pull_files(self.key, self.images, logins),
            output=output,
        )

    def _cause(self, process: Process) -> str:
        """skopeo's complaint, without any secret that a registry or a proxy may have quoted."""
        text = re.sub(r'(?m)^time="\S+" level=\w+ msg="(.*)"$', r"\1", process.log).replace('\\"', '"')
        for secret in _secrets():
            text = text.replace(secret, "***")
        return re.sub(r"(?<=//)[^/\s@]+@|(?<=\?)\S*=[^\s\"]*", "", text) or "skopeo was killed"


def _measure(job: Job, process: Process) -> tuple[int, int]:
    """The bytes downloaded, and the megabytes written, which also grow while layers are unpacked."""
    downloaded = written = 0
    with contextlib.suppress(OSError, psutil.Error):
        downloaded = sum(file.stat().st_size for file in job.files.glob("*/*"))
        written = sum(child.io_counters().write_chars for child in psutil.Process(process.pid).children(recursive=True))
    return downloaded, written >> 20


def _secrets() -> list[str]:
    found = [secret for login in credentials.logins().values() for secret in login.values()]
    for secret in list(found):
        with contextlib.suppress(ValueError):
            found.append(base64.b64decode(secret).decode().partition(":")[2])
    return [secret for secret in found if len(secret) > 3]


def _hint(cause: str) -> str:
    if _NO_LOGIN.search(cause):
        return f"Check its name. If it is private, run `docker login` or set {credentials.AUTH_VARIABLE}."
    if _UNKNOWN.search(cause):
        return "Check its name and tag."
    if "HTTP response to HTTPS" in cause:
        return "List a registry that speaks plain HTTP in `images.insecure`."
    if "x509" in cause:
        return "Put the certificate of the registry's authority in `images.certificates`."
    return "A login or a mirror, in `images.mirrors`, may help." if _TRANSIENT.search(cause) else ""
