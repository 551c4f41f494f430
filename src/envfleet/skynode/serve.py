"""A task's `run`: starts the supervisor, and shows its log until the agent ends."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from envfleet.skynode.job import PACKED_VARIABLE, PORT, SYSTEM_PATH, Job, StepError, as_root, claim, succeeds
from envfleet.skynode.pod import Pod
from envfleet.skynode.supervisor import Plan
from envfleet.skynode.unpack import unpack

KEY_FILE = "secret"
NODE_DISK = Path("/var/lib/envfleet")  # If a disk is mounted there, as in a pod, boxes and images are kept on it.
_MAIN = [sys.executable, "-I", str(Path(__file__).with_name("main.py"))]
_CLOUDS_WITH_NOTICES = ("aws", "gcp", "azure")
_COULD_NOT_START = (1, 2)  # The statuses of a failed build and of a bad spec.


def serve(job: Job, folder: Path, variables: Mapping[str, str]) -> int:
    """Serve until the agent ends, and give the job's exit status."""
    log = folder / f"log.{hashlib.sha256(job.id.encode()).hexdigest()[:8]}"
    status_file = Path(f"{log}.status")
    # Ray runs a job again if its worker is killed. The first run's agent is still serving then.
    if not log.exists():
        owned, variables = claim(job, folder), dict(variables)
        if job.has_controller:
            variables["ENVFLEET_SECRET"] = (folder / KEY_FILE).read_text()
            (folder / KEY_FILE).unlink()
            fleet = [str(folder / "fleet" / "fleet.yaml")]
        else:
            fleet = _recipes_fleet(job, folder, variables)
        if os.path.ismount(NODE_DISK):
            succeeds([*as_root(), "chmod", "go-w", str(NODE_DISK)])  # Kubernetes lets every user write there.
            variables.update(ENVFLEET_CACHE=str(NODE_DISK / "cache"))
            fleet += ["--dir", str(NODE_DISK / "node")]
        start(plan(job, folder, fleet, status_file, owned=owned), log, variables)
    follow(log)
    try:
        return job_status(int(status_file.read_text()), len(job.addresses))
    except (OSError, ValueError):
        raise StepError("The agent's supervisor failed, or was killed.") from None


def plan(job: Job, folder: Path, fleet: Sequence[str], status_file: Path, *, owned: bool) -> Plan:
    """The supervisor's plan. `fleet` is the agent's spec file and flags, and `owned` says that the fleet made this."""
    agent = [str((folder / "venv").resolve() / "bin" / "python"), "-m", "envfleet", "node", *fleet]
    agent += ["--id", job.node or f"node-{job.rank}", "--on-skypilot"]
    agent += ["--host", "0.0.0.0", "--port", str(PORT), "--port-file", str(folder / "port")]
    if job.deadline is not None:
        agent += ["--deadline", str(job.deadline)]
    if job.spot and job.cloud in _CLOUDS_WITH_NOTICES:
        agent += ["--spot", job.cloud]
    ending = []
    if owned:
        agent.append("--rented")
        ending = [*_MAIN, "delete-pod"] if job.in_pod else ["shutdown", "-h", "now"]
    is_head = job.rank == 0
    return Plan(
        folder=str(folder),
        agent=agent,
        status_file=str(status_file),
        ending=ending,
        power_off_after=job.power_off_after,
        wait_for=list(job.addresses) if is_head else [],
        sky_folder=str(folder.parent / ".sky") if is_head else "",
        job_number=job.number,
    )


def job_status(agent_status: int, nodes: int) -> int:
    """One node's failure makes SkyPilot end the job everywhere, which is right only if the agent could not start."""
    if nodes == 1:
        return agent_status
    return 1 if agent_status in _COULD_NOT_START else 0


def start(plan: Plan, log: Path, variables: Mapping[str, str]) -> None:
    """Start a supervisor, which keeps the log locked until its agent ends, however that happens."""
    log.touch(mode=0o600)
    # As root, so that rollouts can be sandboxed. `sudo` replaces the PATH, and passes on no file but the first three.
    path = f"PATH={variables.get('PATH', os.defpath)}:{SYSTEM_PATH}"
    command = [*as_root("-EH"), "env", path, *_MAIN, "supervise", plan.to_json()]
    with open(log, "rb") as lock, open(log, "ab") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(command, env=variables, stdin=lock, stdout=output, stderr=output)


def follow(log: Path) -> None:
    """Copy the log to standard output until it is unlocked."""
    with open(log, "rb") as file:
        ended = False
        while not ended:
            time.sleep(0.1)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                ended = True
            shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _recipes_fleet(job: Job, folder: Path, variables: Mapping[str, str]) -> list[str]:
    """Write a recipe's spec, and give the agent's arguments for it. With peers, an agent also runs a balancer."""
    if not variables.get("ENVFLEET_SPEC"):
        raise StepError("ENVFLEET_SPEC is empty. Put the text of a fleet.yaml in it, under the recipe's `envs`.")
    if variables.get(PACKED_VARIABLE):
        if not Path("fleet.tar").exists():
            raise StepError(f"The workdir has no fleet.tar. With a folder of your own, remove {PACKED_VARIABLE}.")
        unpack(Path.cwd(), folder)
        spec_file, arguments = folder / "fleet" / "fleet.yaml", []
    else:
        spec_file, arguments = folder / "fleet.yaml", ["--workdir", os.getcwd()]
    spec_file.write_text(variables["ENVFLEET_SPEC"] + "\n", encoding="utf-8")
    arguments.insert(0, str(spec_file))
    if variables.get("SERVERS_PER_NODE"):
        arguments.append(f"--servers={variables['SERVERS_PER_NODE']}")
    arguments += [f"--peer=https://{address}:{PORT}" for address in job.addresses]
    hosts = [*job.addresses[job.rank : job.rank + 1], *variables.get("ENVFLEET_HOSTS", "").replace(",", " ").split()]
    if job.in_pod:
        with contextlib.suppress(StepError):  # `setup` has already warned of a token that may not look.
            hosts += Pod.this(variables).public_hosts()
    return [*arguments, *(f"--public-host={host}" for host in hosts)]
