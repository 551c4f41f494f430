"""Image boxes and their cgroups, on this machine's version of those, and on version 2 in the emulated machine."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

import virtual_machine
from envfleet import LimitExceeded
from envfleet.spec import SHELL_SERVICE
from images import bases
from rig import Rig
from small_machine import small_machine
from support import until, write_files

PATIENCE = 2400
pytestmark = [pytest.mark.manual, pytest.mark.images, pytest.mark.timeout(PATIENCE + 300)]
MB = 2**20
SPIN = "while :; do :; done >/dev/null 2>&1 & echo $! >/spinning"
TICKS = "cut -d' ' -f14 /proc/$(cat /spinning)/stat"


@pytest.fixture(scope="module")
def machine():
    with small_machine(memory=1500 * MB, threads=600) as machine:
        assert machine.version == os.environ.get("EXPECTED_CGROUPS", machine.version)
        yield machine


@pytest.fixture(scope="module")
def rig(machine, busybox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    write_files(folder, {"box/Dockerfile": f"FROM {busybox}\nRUN echo built >/note"})
    rig = Rig(folder, SHELL_SERVICE, image=str(folder / "box"), limits={"memory": "200MB", "processes": 40})
    rig.prefix = [*machine.prefix, "taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with rig:
        yield rig
        until(lambda: not list((folder / "n0/envfleet-work/boxes").iterdir()))
    until(lambda: not machine.groups())
    assert str(folder) not in Path("/proc/self/mountinfo").read_text()


async def test_a_built_box_starts_in_a_cgroup(machine, rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        assert (await rollout.exec("cat /note; id -u")).stdout == "built\n0\n"
        assert (await fleet.status())["nodes"][0]["sandbox"]["cgroups"] == machine.version


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("(head -c 200000000 /dev/zero | sort) || true", "memory"),
        ("head -c 200000000 /dev/zero >/dev/shm/big || true", "memory"),
        ("for n in $(seq 60); do sleep 1000 & done", "processes"),
    ],
)
async def test_a_limit_is_a_fault_of_its_own_box_alone(rig, command, reason):
    async with rig.connect() as fleet, fleet.rollout() as neighbour, fleet.rollout(memory="50MB") as greedy:
        with pytest.raises(LimitExceeded) as raised:
            await greedy.exec(command)
        assert raised.value.reason == reason
        assert (await neighbour.exec("true")).exit_code == 0


async def test_busy_boxes_share_a_core_by_their_cpus(rig):
    async def ticks():
        return [int((await rollout.exec(TICKS)).stdout) for rollout in (small, large)]

    async with rig.connect() as fleet, fleet.rollout(cpus=0.25) as small, fleet.rollout(cpus=1) as large:
        for rollout in (small, large):
            assert (await rollout.exec(f"nproc; {SPIN}")).stdout == "1\n"
        before = await ticks()
        await asyncio.sleep(20)
        after = await ticks()
        assert 3 < (after[1] - before[1]) / (after[0] - before[0]) < 5


@pytest.mark.emulated
def test_all_of_that_holds_on_version_2(tmp_path):
    bases.new_cache(tmp_path / "files/cache")  # The emulated machine has no network.
    subprocess.run(["mkfs.ext4", "-q", "-d", tmp_path / "files", tmp_path / "disk", "8G"], check=True)
    variables = {"EXPECTED_CGROUPS": "v2", "ENVFLEET_TEST_SANDBOX": 1, "ENVFLEET_CACHE": "/var/tmp/cache"}
    variables |= {"ENVFLEET_TEST_CACHE": "/var/tmp/tests", "TMPDIR": "/var/tmp"}
    options = ["-q", "--tb=short", "--durations=9", "-p", "no:cacheprovider", "-m", "not emulated"]
    done = virtual_machine.run(
        [sys.executable, "-m", "pytest", *options, __file__], PATIENCE, disk=tmp_path / "disk", **variables
    )
    print(done.stdout)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
