"""Launches a one-node cluster, or calls that off. Each function runs in a thread of its own."""
# mypy takes the folder of recipes for the `sky` package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import contextlib
import copy
import fcntl
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any

import sky
from sky import skypilot_config
from sky.server import common as server
from sky.utils import schemas

from . import Refusal, catalog, causes, clusters, plain, pod_config, pods
from .machine_watch import MachineWatch
from .messages import ClusterLocation, Launch, Launched
from .price_messages import POD_CLOUDS, Target

closing = threading.Event()
_called_off: set[str] = set()
_submitting = threading.Lock()  # Held from the look at `_called_off` until SkyPilot has the launch.
_no_sandbox_in: set[str] = set()  # The Kubernetes contexts that have refused a pod with what the sandbox needs.
# Where a machine has an identity of its own that autodown can use. SkyPilot reaches Azure only through `az login`.
_SELF_SUFFICIENT = {"aws": "NO_UPLOAD", "gcp": "SERVICE_ACCOUNT", "kubernetes": "SERVICE_ACCOUNT"}
_STAGES = {"Instance is up": "preparing", "Pod is up": "preparing", "Syncing files": "uploading"}
_LOG_LINES = 2000


class _PodRefused(Refusal):
    """The cluster's policy does not admit the pod."""


def launch(wanted: Launch, report: Callable[[str], None]) -> Launched:
    """Rent a machine and submit its job. A launch that fails removes its own cluster."""
    target, sandbox = wanted["target"], wanted["sandbox"]
    if target["cloud"] in POD_CLOUDS and sandbox != "none" and target["region"] not in _no_sandbox_in:
        try:
            return _launch(wanted, {target["cloud"]: {"pod_config": copy.deepcopy(pod_config.FOR_SANDBOX)}}, report)
        except _PodRefused as refusal:
            if sandbox == "images":
                raise Refusal("sandbox", str(refusal), f"{pod_config.IMAGES_NEED} {refusal.hint}") from None
            if sandbox == "required":
                raise Refusal("sandbox", str(refusal), f"{refusal.hint} `sandbox: auto` goes on without.") from None
            _no_sandbox_in.add(target["region"])  # The node will say what it lacks.
    return _launch(wanted, {}, report)


def call_off(cluster: str, lock: str) -> ClusterLocation | None:
    """End a launch in progress, whichever process began it. Returns where to look for its machines."""
    _called_off.add(cluster)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A launch that cannot open the file either is never submitted.
            held.enter_context(_locked(lock))
        with _submitting:  # A launch in this process may hold the lock on a file that was since deleted.
            pass
        sky.get(sky.status([cluster]))  # Starts the API server, which `api_status` does not.
        # Old API servers ignore the filter.
        requests = [each for each in sky.api_status(cluster_name=cluster) if each.cluster_name == cluster]
        if launches := [each.request_id for each in requests if each.name == "sky.launch"]:
            sky.get(sky.api_cancel(launches, silent=True))
    return clusters.place_by_name(cluster)


def refusal_for(target: Target, texts: list[str], log_of: str = "") -> Refusal:
    """The failure that these errors of a launch show. `log_of` is the cluster whose provision log has more."""
    cause, words = causes.find(texts)
    cloud, place = target["cloud"], f"{target['cloud']} {target['region']}"
    machine = f"{'spot' if target['spot'] else 'on-demand'} {target['machine']}"
    what = {
        "capacity": f"{place} has no capacity for {machine}",
        "quota": f"{place} has no quota for {machine}",
        "credentials": f"{cloud} refused the credentials",
        "cloud_refused": f"{place} refused the launch",
    }.get(cause.reason, f"SkyPilot could not launch {machine} in {place}")
    more = f" SkyPilot's log: `sky logs --provision {log_of}`." if log_of else ""
    kind = _PodRefused if cause is causes.POD_REFUSED else Refusal
    return kind(cause.reason, f"{what}: {words.rstrip('.')}.", (cause.hint.format(cloud=cloud) + more).strip())


def _launch(wanted: Launch, settings: dict[str, Any], report: Callable[[str], None]) -> Launched:
    cluster, target = wanted["cluster"], wanted["target"]
    is_pod, request, watch = target["cloud"] in POD_CLOUDS, None, None
    try:
        job = sky.Task.from_yaml_config(copy.deepcopy(wanted["task"]))
        resources = catalog.resolve(wanted["choices"], target)
        if is_pod:  # SkyPilot would make a load balancer for the agent's port, which is billed and often public.
            resources = resources.copy(ports=_without(wanted["port"], resources.ports) or None)
        job.set_resources(resources)
        # SkyPilot's config is the whole process's, so outside the lock another launch's would be taken for the user's.
        with _locked(wanted["lock"]), _submitting, _configured(_identities(target), settings):
            if cluster in _called_off or closing.is_set():
                raise Refusal("launch", "The launch was called off.")
            request = sky.launch(job, cluster_name=cluster)
        with MachineWatch(cluster, request) as watch:
            number, handle = sky.stream_and_get(request, output_stream=_Stages(report, watch.note_machine))
        return Launched(job=number, place=clusters.place_of(handle), pod=pods.pod_of(handle) if is_pod else None)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        if cluster in _called_off:
            raise
        logged = _provision_errors(cluster) if request else []
        if request:
            with contextlib.suppress(Exception):  # The controller's own `remove` reports what this leaves.
                sky.get(sky.down(cluster))
        if watch and watch.machine_is_gone:
            message = f"Its machine in {target['cloud']} {target['region']} ended while SkyPilot set it up."
            raise Refusal("launch", message) from error
        if isinstance(error, sky.exceptions.CommandError):  # Its text is a script's output, which could say anything.
            raise
        raised = [*getattr(error, "failover_history", []), error]
        texts = logged + [f"{type(each).__name__}: {plain(each)}" for each in raised]
        raise refusal_for(target, texts, cluster if logged else "") from error


def _without(port: int, ports: list[str] | None) -> list[str]:
    """SkyPilot's ports but for one. It has joined neighbouring ports into ranges."""
    kept = []
    for each in ports or []:
        low, high = int(each.split("-")[0]), int(each.split("-")[-1])
        pieces = [(low, min(high, port - 1)), (max(low, port + 1), high)]
        kept += [f"{first}-{last}" for first, last in pieces if first <= last]
    return kept


def _provision_errors(cluster: str) -> list[str]:
    text = io.StringIO()
    with contextlib.suppress(Exception):  # There is no log if the launch failed before the cloud was asked.
        sky.client.sdk.tail_provision_logs(cluster, follow=False, tail=_LOG_LINES, output_stream=text)
    return causes.errors_in(plain(text.getvalue()))


def _identities(target: Target) -> dict[str, Any]:
    """Settings that keep credentials off the node. By default SkyPilot copies those of every cloud to every node."""
    cloud = target["cloud"]
    sections = schemas.get_config_schema()["properties"]
    identities = {name: "NO_UPLOAD" for name in sections if "remote_identity" in sections[name].get("properties", {})}
    identities.pop(cloud, None)
    # A remote API server's administrator may have chosen the identity, and we cannot see that.
    if server.is_api_server_local():
        if cloud in _SELF_SUFFICIENT and not skypilot_config.get_nested((cloud, "remote_identity"), None):
            identities[cloud] = _SELF_SUFFICIENT[cloud]
        context = target["region"]
        if cloud in POD_CLOUDS and not pods.user_chose_account(context) and pods.make_service_account(context):
            identities["kubernetes"] = pods.SERVICE_ACCOUNT
    return {name: {"remote_identity": identity} for name, identity in identities.items()}


@contextlib.contextmanager
def _configured(*overrides: dict[str, Any]) -> Iterator[None]:
    config = skypilot_config.to_dict()
    for each in overrides:
        config = skypilot_config.overlay_skypilot_config(config, each)
    with skypilot_config.replace_skypilot_config_in_process(config):
        yield


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _Stages(io.TextIOBase):
    """A stream that passes a launch's output to the log, and reports the stages that it shows."""

    def __init__(self, report: Callable[[str], None], on_machine: Callable[[], None]) -> None:
        self._report, self._on_machine = report, on_machine

    def write(self, text: str) -> int:
        """Take a piece of SkyPilot's output."""
        print(text, end="", flush=True)
        for sign, stage in _STAGES.items():
            if sign in text:
                self._report(stage)
                self._on_machine()
        return len(text)
