"""The SkyPilot job that a step is part of, and what the steps share."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

PORT = 8443
LISTENING = "envfleet: the agent is listening"
UNFIT = "envfleet: this machine cannot make the boxes that the fleet needs"
POWER_OFF_AFTER = 600
PORTS_VARIABLE = "ENVFLEET_PORTS"
PACKED_VARIABLE = "ENVFLEET_PACKED"
SYSTEM_PATH = "/usr/sbin:/sbin"
# SkyPilot runs Kubernetes on the machines of an SSH pool.
_POD_CLOUDS = ("kubernetes", "ssh")


class StepError(Exception):
    """A step cannot go on. The message is for the user."""


@dataclass(frozen=True)
class Job:
    """What SkyPilot and the task say of a job, on one of its nodes."""

    id: str
    cloud: str
    rank: int
    addresses: tuple[str, ...]  # Of the job's nodes, which in `setup` are not yet known.
    cluster_addresses: tuple[str, ...]  # Of all the cluster's nodes, in `setup` alone.
    pod_uid: str
    node: str  # The name that a controller gave this node. In a recipe it is empty.
    spot: bool
    deadline: float | None
    power_off_after: float

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> Job:
        """The job that these environment variables describe."""
        if not {"SKYPILOT_TASK_ID", "SKYPILOT_CLUSTER_INFO"} <= variables.keys():
            raise StepError("This is not a SkyPilot job. Run this step from a task's `setup` or `run`.")
        power_off_after = _seconds(variables, "ENVFLEET_POWER_OFF_AFTER")
        return cls(
            id=variables["SKYPILOT_TASK_ID"],
            cloud=json.loads(variables["SKYPILOT_CLUSTER_INFO"])["cloud"].lower(),
            rank=int(variables.get("SKYPILOT_NODE_RANK") or variables.get("SKYPILOT_SETUP_NODE_RANK") or 0),
            addresses=tuple(variables.get("SKYPILOT_NODE_IPS", "").split()),
            cluster_addresses=tuple(variables.get("SKYPILOT_SETUP_NODE_IPS", "").split()),
            pod_uid=variables.get("SKYPILOT_POD_UID", ""),
            node=variables.get("ENVFLEET_NODE", ""),
            spot=variables.get("ENVFLEET_SPOT") == "1",
            deadline=_seconds(variables, "ENVFLEET_DEADLINE"),
            power_off_after=POWER_OFF_AFTER if power_off_after is None else power_off_after,
        )

    @property
    def number(self) -> str:
        """Its place among the cluster's jobs, from 1."""
        return self.id.rpartition("_")[2]

    @property
    def in_pod(self) -> bool:
        """Whether the node is a Kubernetes pod."""
        return self.cloud in _POD_CLOUDS

    @property
    def has_controller(self) -> bool:
        """Whether a controller launched it, and not a person with a recipe."""
        return bool(self.node)


def claim(job: Job, folder: Path) -> bool:
    """Whether the fleet made this machine or pod: it is, or was, the first job there. Leaves a mark for later jobs."""
    if job.cloud == "slurm":  # The machines and the home folder are shared.
        return False
    # A pod's home may be a volume that other pods get later, so the mark names the pod.
    mark = folder / (f"pod-{job.pod_uid}" if job.in_pod else "rented")
    if job.number == "1":
        mark.touch()
    return mark.exists()


def as_root(*flags: str) -> list[str]:
    """The words that make a command run as root. There are none if this is root, or if `sudo` would refuse."""
    sudo = ["sudo", "-n", *flags]
    return sudo if os.geteuid() != 0 and succeeds([*sudo, "true"]) else []


def succeeds(command: list[str], text: str = "") -> bool:
    """Run a command with this input, quietly and for at most a minute."""
    try:
        return subprocess.run(command, input=text.encode(), capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def say(text: str) -> None:
    """Write a line to the job's log."""
    print(f"envfleet: {text}", flush=True)


def _seconds(variables: Mapping[str, str], name: str) -> float | None:
    if not variables.get(name):
        return None
    try:
        if 0 <= float(variables[name]) < 2**32:
            return float(variables[name])
    except ValueError:
        pass
    raise StepError(f"{name} is {variables[name]!r}. Give a number of seconds.")
