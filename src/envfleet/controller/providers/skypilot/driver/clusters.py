"""Launches, asks after and removes one-node clusters. Each function runs in a thread of its own."""
# mypy takes the folder of recipes for the `sky` package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import contextlib
import fcntl
import io
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import sky
from sky import global_user_state, provision, skypilot_config
from sky.server import common as server
from sky.utils import schemas

from . import Refusal, catalog, plain
from .messages import Cluster, ClusterLocation, Launch, Launched, Task

closing = threading.Event()
_called_off: set[str] = set()
_submitting = threading.Lock()  # Held from the look at `_called_off` until SkyPilot has the launch.
# Where a machine has an identity of its own that autodown can use. SkyPilot reaches Azure only through `az login`.
_SELF_SUFFICIENT = {"aws": "NO_UPLOAD", "gcp": "SERVICE_ACCOUNT", "kubernetes": "SERVICE_ACCOUNT"}
_STAGES = {"Instance is up": "preparing", "Pod is up": "preparing", "Syncing files": "uploading"}
_GONE_WITHIN = 300


def launch(wanted: Launch, report: Callable[[str], None]) -> Launched:
    """Rent a machine and submit its job. A launch that fails removes its own cluster."""
    cluster, target = wanted["cluster"], wanted["target"]
    job = sky.Task.from_yaml_config(wanted["task"])
    job.set_resources(catalog.resolve(wanted["choices"], target))
    with _locked(wanted["lock"]), _submitting, _without_uploading_credentials(target["cloud"]):
        if cluster in _called_off or closing.is_set():
            raise Refusal("launch", "The launch was called off.")
        request = sky.launch(job, cluster_name=cluster)
    try:
        number, handle = sky.stream_and_get(request, output_stream=_Stages(report))
    except BaseException:
        if cluster not in _called_off:
            with contextlib.suppress(Exception):  # The controller's own `remove` reports what this leaves.
                sky.get(sky.down(cluster))
        raise
    return Launched(job=number, place=_place(handle))


def address(cluster: str, port: int) -> str | None:
    """Where a port of the cluster is reached, or None until Kubernetes has given the Service an address."""
    found: str | None = sky.get(sky.endpoints(cluster, port)).get(port)
    return found


def job_state(cluster: str, job: int | None, place: ClusterLocation | None) -> str:
    """SkyPilot's name for the job's state. GONE if its machine is, and UNKNOWN if only the cloud answers."""
    try:
        states = sky.get(sky.job_status(cluster, [job] if job else None))
    except sky.exceptions.ClusterDoesNotExist:
        return "GONE"
    except (sky.exceptions.ClusterNotUpError, sky.exceptions.CommandError):
        records = sky.get(sky.status([cluster], refresh=sky.StatusRefreshMode.FORCE))
        if not any(record.status.name in ("INIT", "UP") for record in records):
            return "GONE"
        # When SkyPilot cannot reach the cloud, it gives its old record and no error. Asking the cloud does raise.
        if place is not None and not _survivors(cluster, place):
            return "GONE"
        return "UNKNOWN"
    return next((str(state.name) for state in states.values() if state), "UNKNOWN")


def logs(cluster: str, job: int | None, lines: int) -> str:
    """The last lines of a job's output, without SkyPilot's decorations."""
    text = io.StringIO()
    sky.tail_logs(cluster, job, follow=False, tail=lines, output_stream=text)
    return "".join(line for line in plain(text.getvalue()).splitlines(True) if not line.startswith(("├── ", "└── ")))


def execute(cluster: str, task: Task) -> None:
    """Run a task on the cluster, and wait for it to succeed."""
    number, _ = sky.get(sky.exec(sky.Task.from_yaml_config(task), cluster))
    text = io.StringIO()
    if sky.tail_logs(cluster, number, follow=True, output_stream=text):
        raise Refusal("launch", plain(text.getvalue())[-2000:])


def call_off(cluster: str, lock: str) -> ClusterLocation | None:
    """End a launch in progress, whichever process began it. Returns where to look for its machines."""
    _called_off.add(cluster)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A launch that cannot open the file either is never submitted.
            held.enter_context(_locked(lock))
        with _submitting:  # A launch in this process may hold the lock on a file that was since deleted.
            pass
        sky.get(sky.status([cluster]))  # Starts the API server, which `api_status` does not.
        requests = [each.request_id for each in sky.api_status(cluster_name=cluster) if each.name == "sky.launch"]
        if requests:
            sky.get(sky.api_cancel(requests, silent=True))
    places = [_place(record.handle) for record in sky.get(sky.status([cluster])) if record.handle]
    return places[0] if places else None


def remove(cluster: str, place: ClusterLocation | None) -> None:
    """Run SkyPilot's `down`, and return only once neither SkyPilot nor the cloud lists the cluster."""
    try:
        sky.get(sky.down(cluster))
    except sky.exceptions.ClusterDoesNotExist:
        pass
    except Exception:
        if place is None:
            raise
        _terminate_survivors(cluster, place)
        with contextlib.suppress(sky.exceptions.ClusterDoesNotExist):
            sky.get(sky.down(cluster))
    if place is not None:
        _terminate_survivors(cluster, place)
    if sky.get(sky.status([cluster])):
        raise Refusal("launch", "SkyPilot still lists it.")


def listed(prefix: str) -> list[Cluster]:
    """The clusters whose names start with `prefix`."""
    records = sky.get(sky.status())
    if any(record.name.startswith(prefix) for record in records):  # SkyPilot lists what autodown ended until it looks.
        records = sky.get(sky.status([f"{prefix}*"], refresh=sky.StatusRefreshMode.AUTO))
    return [
        {"cluster": record.name, "status": record.status.name, "cloud": record.cloud, "region": record.region}
        for record in records
        if record.name.startswith(prefix)
    ]


def _survivors(cluster: str, place: ClusterLocation) -> list[str]:
    """The cluster's machines that the cloud itself lists as not terminated."""
    found = provision.query_instances(place["cloud"], cluster, place["name"], place["config"])
    return [name for name, (state, _) in found.items() if state is not None]


def _terminate_survivors(cluster: str, place: ClusterLocation) -> None:
    """Ask the cloud itself, since SkyPilot's record can be gone while a machine is not."""
    deadline = time.monotonic() + _GONE_WITHIN
    while survivors := _survivors(cluster, place):
        if time.monotonic() > deadline:
            raise Refusal("launch", f"{place['cloud']} still lists {', '.join(survivors)}.")
        provision.terminate_instances(place["cloud"], place["name"], place["config"])
        time.sleep(5)


def _place(handle: Any) -> ClusterLocation | None:
    """A cluster's location. None behind a remote API server, which alone has the credentials to ask the cloud."""
    if not server.is_api_server_local() or not handle.cluster_yaml:
        return None
    try:
        config = global_user_state.get_cluster_yaml_dict(handle.cluster_yaml)["provider"]
    except ValueError:  # The cluster was removed a moment ago.
        return None
    config.pop("docker_login_config", None)
    return {"cloud": repr(handle.launched_resources.cloud), "name": handle.cluster_name_on_cloud, "config": config}


@contextlib.contextmanager
def _without_uploading_credentials(target: str) -> Iterator[None]:
    """By default SkyPilot copies the credentials of every cloud to every node."""
    overrides = {}
    for cloud, section in schemas.get_config_schema()["properties"].items():
        if "remote_identity" not in section.get("properties", {}):
            continue
        if cloud != target:
            overrides[cloud] = {"remote_identity": "NO_UPLOAD"}
        elif cloud in _SELF_SUFFICIENT and not skypilot_config.get_nested((cloud, "remote_identity"), None):
            overrides[cloud] = {"remote_identity": _SELF_SUFFICIENT[cloud]}
    merged = skypilot_config.overlay_skypilot_config(skypilot_config.to_dict(), overrides)
    with skypilot_config.replace_skypilot_config_in_process(merged):
        yield


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _Stages(io.TextIOBase):
    """A stream that passes a launch's output to the log, and reports the stages that it shows."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def write(self, text: str) -> int:
        """Take a piece of SkyPilot's output."""
        print(text, end="", flush=True)
        for sign, stage in _STAGES.items():
            if sign in text:
                self._report(stage)
        return len(text)
