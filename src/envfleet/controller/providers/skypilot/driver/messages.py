"""Every message between the bridge and the driver. Each is one line of JSON.

The bridge sends an `Envelope`. The driver answers with any number of `Stage`, and then one `Done` or `Failed`.
Both sides import this file, so it uses the standard library alone, and nothing newer than Python 3.9.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Union

from .price_messages import GetPrices, Resources, Target

# In SkyPilot's own YAML format.
Task = dict[str, Any]
Sandbox = Literal["auto", "required", "none", "images"]  # As in a spec, or required because the fleet needs images.

# Each is the reason of a LaunchError in `envfleet.faults`.
Reason = Literal["launch", "capacity", "quota", "credentials", "cloud_refused", "sandbox", "spec", "extra"]


class ClusterLocation(TypedDict):
    """What it takes to ask a cloud about one cluster's machines, without SkyPilot's record. Fleets store it."""

    cloud: str
    name: str
    config: dict[str, Any]


class Pod(TypedDict):
    """Where a node's pod is. Fleets store it."""

    name: str
    namespace: str
    context: str | None  # None inside the cluster.
    ip: str


class Launched(TypedDict):
    """The result of `Launch`."""

    job: int | None
    place: ClusterLocation | None
    pod: Pod | None


class Finding(TypedDict):
    """One line of the result of `Check`."""

    verdict: Literal["ok", "note", "problem"]
    text: str


class Cluster(TypedDict):
    """One cluster in the result of `ListClusters`."""

    cluster: str
    status: str
    cloud: str
    region: str


class Launch(TypedDict):
    """Rent exactly `target`, and submit `task` to it. `lock` is the file that orders this and `CallOff`."""

    op: Literal["launch"]
    cluster: str
    task: Task
    choices: list[Resources]
    target: Target
    port: int  # The agent's.
    sandbox: Sandbox
    lock: str


class Check(TypedDict):
    """Find out what would stop such a launch, and make nothing."""

    op: Literal["check"]
    choices: list[Resources]
    target: Target
    sandbox: Sandbox


class CheckLogin(TypedDict):
    """Fail unless the target's cloud takes the credentials now. The result is a list of notes for the user."""

    op: Literal["check_login"]
    target: Target


class GetAddress(TypedDict):
    """Find where a port of the cluster is reached. The result is text, or None while it has no address."""

    op: Literal["address"]
    cluster: str
    port: int


class GetJobState(TypedDict):
    """Ask after the agent's job. The result is SkyPilot's name for its state, UNKNOWN or GONE."""

    op: Literal["job_state"]
    cluster: str
    job: int | None
    place: ClusterLocation | None


class GetLogs(TypedDict):
    """Read the last lines of a job's output. The result is text."""

    op: Literal["logs"]
    cluster: str
    job: int | None
    lines: int


class Execute(TypedDict):
    """Run a task to its end on a cluster that exists. It has no result."""

    op: Literal["execute"]
    cluster: str
    task: Task


class CallOff(TypedDict):
    """End a launch in progress, whichever process began it. The result is the cluster's `ClusterLocation`, or None."""

    op: Literal["call_off"]
    cluster: str
    lock: str


class Remove(TypedDict):
    """Take a cluster down, and see that its machines are gone. It has no result."""

    op: Literal["remove"]
    cluster: str
    place: ClusterLocation | None


class ListClusters(TypedDict):
    """List the clusters whose names start with `prefix`."""

    op: Literal["list"]
    prefix: str


Request = Union[  # noqa: UP007
    GetPrices, Check, CheckLogin, Launch, GetAddress, GetJobState, GetLogs, Execute, CallOff, Remove, ListClusters
]


class Envelope(TypedDict):
    """A request, with the number that its replies bring back. Its sender waits for `within` seconds."""

    id: int
    within: float
    request: Request


class Stage(TypedDict):
    """A launch has reached a new stage."""

    id: int
    kind: Literal["stage"]
    stage: str


class Done(TypedDict):
    """The request succeeded. `Bridge.ask` gives the type of each request's result."""

    id: int
    kind: Literal["done"]
    result: object


class Failed(TypedDict):
    """The request failed."""

    id: int
    kind: Literal["failed"]
    reason: Reason
    message: str
    hint: str


Reply = Union[Stage, Done, Failed]  # noqa: UP007
