import json
import os
import shutil
import subprocess
import sys

import pytest

from chaos.coding.trainer import BOXES, CLIENTS
from chaos.faults import FAULTS, LONG_SECONDS, MAY_BE_LONG
from chaos.journal import Journal
from chaos.run import MUST_BE_ZERO
from chaos.tasks import SPECIAL_STEPS
from support import ROOT, eventually

ROUNDS = 2
TASKS_PER_FAULT = 20


def can_make_hosts():
    programs = ("ip", "ss", "nft", "unshare", "nsenter")
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, programs)):
        return False
    probe = ["unshare", "--net", "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def run_chaos(module, *options):
    """The run's report. Its list of faults goes to stderr, which pytest shows if the test fails."""
    command = [sys.executable, "-m", module, *options]
    with subprocess.Popen(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True) as run:
        try:
            output, _ = run.communicate()
        finally:
            run.terminate()  # Unlike SIGKILL, this lets it end its fleet.
    print(output)
    assert output, f"The run exited {run.returncode} with no report."
    return json.loads(output)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_no_fault_reaches_a_result_or_leaks_anything(tmp_path):
    if not can_make_hosts():
        pytest.skip("needs root, iproute2, nftables and network namespaces")
    tasks = ROUNDS * len(FAULTS) * TASKS_PER_FAULT
    options = [f"--rollouts={tasks}", f"--every={TASKS_PER_FAULT}", f"--longest={LONG_SECONDS}", f"--logs={tmp_path}"]
    report = run_chaos("chaos.run", *options)

    assert {name: report[name] for name in MUST_BE_ZERO if report[name]} == {}
    assert report["finished"] == tasks

    # The run did all that it claims to.
    assert report["faults"] == {fault.__name__: ROUNDS for fault in FAULTS}
    assert report["long_faults"] == {fault.__name__: 1 for fault in MAY_BE_LONG}
    assert min(report["finished_by_balancer"][name] for name in ("first", "second")) > tasks / 3
    steps = {step.__name__ for step in SPECIAL_STEPS.values()}
    assert set(report["played"]) >= {*steps, "calls_timed_out", "bystanders"}
    assert report["recovered"]


@pytest.mark.slow
@pytest.mark.images
@pytest.mark.timeout(900)
def test_coding_episodes_outlive_all_of_their_nodes(tmp_path):
    if not can_make_hosts() or not all(map(shutil.which, ("docker-registry", "mmdebstrap"))):
        pytest.skip("needs root, iproute2, nftables, network namespaces, docker-registry and mmdebstrap")
    # With this seed the nodes die when the episodes are more than half played.
    report = run_chaos("chaos.coding", "--episodes=8", "--every=8", "--seed=2", f"--logs={tmp_path}")

    assert report["shortfalls"] == []
    assert report["faults"] == {"kill_all_nodes": 1}
    assert report["finished_by_kind"] == {f"{box}, {client}": 1 for box in BOXES for client in CLIENTS}
    assert report["logged_tracebacks"] == {}


async def test_journal_tells_a_replay_from_a_call_applied_twice(tmp_path):
    journal = Journal(tmp_path / "journal")
    lines = ["once a", "twice a", "twice a", "replayed a", "replayed b", "unannounced a", "unannounced b"]
    (tmp_path / "journal").write_text("".join(f"{line}\n" for line in lines))
    await eventually(lambda: journal.audit(set())["calls_run"] == len(lines))

    audit = journal.audit({"once", "unannounced", "missing"})
    assert (audit["calls_applied_twice"], audit["calls_never_run"], audit["calls_repeated_by_replay"]) == (2, 1, 2)
