"""Limits and shortages, on a machine so small that a few rollouts fill it. `test_cgroup_v2.py` runs these again."""

import asyncio
import contextlib
import os
import signal
import sys

import psutil
import pytest

from core.helpers import appears, python, sh, sleeper, status_is
from envfleet import LimitExceeded, RolloutLost
from envfleet.client.admin import Admin, resources_of
from envfleet.shell.shortages import kills_for_memory
from rig import PROBE, Rig
from small_disk import small_disk
from small_machine import small_machine
from support import eventually, until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="cgroups need Linux")]
MB = 2**20
HOLD = "kept = bytearray(b'x') * {} * 2**20"
FILL = "import time; [time.sleep(0.02) or open(f'{{n}}', 'wb').write(bytes(2**20)) for n in range({})]"
THREADS = "import threading, time; [threading.Thread(target=time.sleep, args=[250]).start() for _ in range({})]"
LIMITS = {"memory": "500MB", "processes": 150, "workspace": "70MB"}


@pytest.fixture(scope="module")
def machine():
    with small_machine(memory=900 * MB, threads=400) as machine:
        yield machine


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    with small_disk(folder := tmp_path_factory.mktemp("rig") / "n0", "100m") as disk:
        yield disk, folder.parent


@pytest.fixture(scope="module")
def rig(machine, disk):
    rig = Rig(disk[1], PROBE, servers_per_node=4, limits=LIMITS)
    rig.prefix = [*machine.prefix, *disk[0].prefix, "taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with rig:
        yield rig
    until(lambda: not machine.groups())


@pytest.fixture(autouse=True)
async def at_rest(rig):
    """A rollout that a fault has ended may still be letting go of what it held."""
    async with rig.connect() as fleet:
        await status_is(fleet, busy=0)


async def ended(rollout, request=None):
    """The fault that ends a rollout, sooner or later."""
    with pytest.raises((LimitExceeded, RolloutLost)) as caught:
        await (request or sh(rollout, "sleep 250"))
    return caught.value


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


async def test_the_node_says_which_cgroups_it_has(machine, rig):
    async with rig.connect() as fleet:
        node = (await fleet.status())["nodes"][0]
    assert (node["sandbox"]["cgroups"], node["notes"]) == (os.environ.get("EXPECTED_CGROUPS", machine.version), [])
    assert node["capacity"]["memory_bytes"] == 900 * MB


@pytest.mark.parametrize(
    ("reason", "command"),
    [
        ("memory", "dd if=/dev/zero of=/dev/null bs=550M count=1; echo survived"),
        ("processes", "(for i in $(seq 200); do sleep 250 >/dev/null 2>&1 & done); echo survived"),
    ],
)
async def test_a_child_that_meets_a_limit_is_its_rollouts_fault_and_no_result(rig, reason, command):
    async with rig.connect() as fleet, fleet.rollout() as modest, fleet.rollout() as greedy, greedy.fork() as twin:
        for rollout in (twin, greedy):
            assert await sh(rollout, "echo fine") == "fine"
            fault = await ended(rollout, sh(rollout, command))
            assert (type(fault), fault.reason) == (LimitExceeded, reason) and "its limit" in fault.message
        assert await sh(modest, "echo fine") == "fine"
    assert resources_of(greedy).cpu_seconds > 0


async def test_the_shell_tools_see_the_kernels_kills_for_memory(rig):
    before = kills_for_memory()
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await ended(rollout, sh(rollout, "dd if=/dev/zero of=/dev/null bs=550M count=1"))
    assert kills_for_memory() > before


async def test_threads_that_the_node_cannot_give_are_not_taken_for_too_many_processes(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await python(rollout, THREADS.format(160))
        fault = await ended(rollout, rollout.call("python", {"code": THREADS.format(5000)}))
        assert fault.reason in ("processes", "overloaded") and "its limit" not in fault.message


async def test_threads_have_a_cap_of_their_own(machine, tmp_path):
    with Rig(tmp_path, PROBE, servers_per_node=1, limits={"processes": 5}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await python(rollout, THREADS.format(1000))
            fault = await ended(rollout, rollout.call("python", {"code": THREADS.format(100)}))
    assert (type(fault), fault.reason) == (LimitExceeded, "processes") and "its limit" in fault.message


async def test_what_forks_keep_of_their_origins_memory_does_not_count_against_it(rig):
    async with rig.connect() as fleet, fleet.rollout() as origin, contextlib.AsyncExitStack() as twins:
        await python(origin, HOLD.format(140))
        for _ in range(3):
            await twins.enter_async_context(origin.fork())
            await python(origin, "kept[::4096] = bytes(len(kept) // 4096)")
        await twins.aclose()
        assert (await ended(origin, python(origin, "more = bytearray(b'x') * 400 * 2**20"))).reason == "memory"


async def test_an_origin_that_took_more_while_it_had_twins_is_ended_when_they_go(rig):
    async with rig.connect() as fleet, fleet.rollout() as origin:
        await python(origin, HOLD.format(200))
        async with origin.fork():
            await python(origin, "more = bytearray(b'x') * 350 * 2**20")
        assert (await ended(origin)).reason == "memory"


@pytest.mark.parametrize("file", ["tempfile.TemporaryFile()", "open(os.memfd_create('x'), 'wb')"])
async def test_files_with_no_name_count_as_disk(rig, file):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        code = f"import os, tempfile, time; kept = {file}; kept.write(bytes(75 * 2**20)); time.sleep(250)"
        fault = await ended(rollout, python(rollout, code))
        assert (type(fault), fault.reason) == (LimitExceeded, "workspace")


@pytest.mark.parametrize(
    ("reason", "hold", "amounts"),
    [
        ("memory", "import time; kept = [time.sleep(0.02) or bytearray(b'x') * 2**22 for _ in range({})]", (105, 80)),
        (
            "processes",
            "import os, time; [time.sleep(0.02) or os.system('sleep 250 &') for _ in range({})]",
            (145, 130),
        ),
        ("workspace", FILL, (60, 35)),
    ],
    ids=["memory", "processes", "disk"],
)
async def test_on_a_node_that_runs_short_the_largest_holder_goes(rig, reason, hold, amounts):
    async with rig.connect() as fleet, fleet.rollout() as most, fleet.rollout() as less:
        await python(most, hold.format(amounts[0]))
        await python(less, hold.format(amounts[1]))
        fault = await ended(most)
        assert (type(fault), fault.reason) == (LimitExceeded, reason) and "held the most" in fault.message
        assert await sh(less, "echo fine") == "fine"


async def test_memory_taken_all_at_once_ends_rollouts_with_faults_and_never_the_agent(rig):
    command = "dd if=/dev/zero bs=450M count=1 2>/dev/null | (sleep 3; wc -c)"
    async with rig.connect() as fleet, contextlib.AsyncExitStack() as stack:
        rollouts = [await stack.enter_async_context(fleet.rollout()) for _ in range(4)]
        results = await asyncio.gather(*(sh(each, command) for each in rollouts), return_exceptions=True)
    faults = [each for each in results if each != str(450 * MB)]
    assert faults and all(getattr(each, "reason", each) in ("memory", "overloaded") for each in faults), results
    assert rig.alive


async def test_a_disk_that_another_program_filled_is_a_fault_for_whoever_meets_it(rig, disk):
    async with rig.connect() as fleet:
        async with fleet.rollout() as rollout:
            disk[0].fill()
            try:
                fault = await ended(rollout, sh(rollout, "head -c 99999 /dev/zero > file 2>/dev/null; echo $?"))
            finally:
                disk[0].free()
            assert (type(fault), fault.reason) == (RolloutLost, "overloaded")
        async with fleet.rollout() as rollout:
            assert await sh(rollout, "echo fine > file; cat file") == "fine"


async def test_a_job_that_met_a_full_disk_and_ended_is_a_fault_of_its_idle_rollout(rig, disk):
    job = "(until [ -e go ]; do sleep 0.1; done; head -c 99999 /dev/zero > file; rm go) >/dev/null 2>&1 &"
    async with rig.connect() as fleet, fleet.rollout() as idle, fleet.rollout() as other:
        await sh(idle, f"touch mine; {job}")
        (workspace,) = (mark.parent for mark in disk[0].path.glob("envfleet-work/boxes/*/workspace/mine"))
        with frozen(rig.nodes[0]):
            disk[0].fill()
            (workspace / "go").touch()
            until(lambda: not (workspace / "go").exists())
        try:
            await ended(other, sh(other, "true"))
        finally:
            disk[0].free()
        assert (await ended(idle, sh(idle, "cat file"))).reason == "overloaded"


async def test_cached_uploads_go_before_any_rollout_does(rig, disk, tmp_path):
    def cached():
        return any(file.stat().st_size == 20 * MB for file in disk[0].path.glob("envfleet-work/*/*") if file.is_file())

    (tmp_path / "big").write_bytes(os.urandom(20 * MB))
    async with rig.connect() as fleet:
        async with fleet.rollout() as uploader:
            await uploader.upload(tmp_path / "big", "big")
            await eventually(cached)
        async with fleet.rollout() as most, fleet.rollout() as less:
            await python(most, FILL.format(50))
            await python(less, FILL.format(25))
            assert [await sh(each, "ls | wc -l") for each in (most, less)] == ["50", "25"] and not cached()


async def test_the_cpu_is_shared_by_rollout_and_not_by_thread_and_waiting_shows(rig):
    async def pressure():
        return (await fleet.status())["nodes"][0]["under_pressure"]

    async def cpu_seconds():
        records = [await Admin(fleet).record(each.id) for each in (one, many)]
        return [record.resources.cpu_seconds for record in records]

    async def spent(seconds):
        now = [after - each for after, each in zip(await cpu_seconds(), before, strict=True)]
        return now if sum(now) > seconds else None

    async with rig.connect() as fleet:
        async with fleet.rollout() as one, fleet.rollout() as many:
            for rollout, count in ((one, 1), (many, 20)):
                await sh(rollout, f"for i in $(seq {count}); do (while :; do :; done) >/dev/null 2>&1 & done")
            await eventually(pressure)
            before = await cpu_seconds()
            of_one, of_many = await eventually(lambda: spent(2))
        assert of_one > of_many / 2  # By thread it would be a twentieth.
        assert resources_of(one).cpu_wait_seconds > of_one / 4


async def test_each_rollout_reports_its_own_use_and_not_its_slots(rig):
    # Counted from the call, since a process's clock starts a moment before it can join its cgroup.
    work = "import time; until = time.process_time() + 2\nwhile time.process_time() < until: pass"
    async with rig.connect() as fleet:
        async with fleet.rollout() as heavy:
            await python(heavy, f"{HOLD.format(200)}; del kept; {work}")
        used = resources_of(heavy)
        assert used.cpu_seconds >= 2 and 200 * MB < used.peak_memory_bytes < 300 * MB
        for _ in range(5):
            async with fleet.rollout() as light:
                pass
            assert 0 < resources_of(light).cpu_seconds < 2 and resources_of(light).peak_memory_bytes < 100 * MB


@pytest.mark.parametrize("sandbox", ["auto", "none"])
async def test_a_killed_agent_leaves_no_process_and_no_cgroup(machine, tmp_path, sandbox):
    command, runs = sleeper()
    before, rig = set(machine.groups()), Rig(tmp_path, PROBE, servers_per_node=1, sandbox=sandbox)
    rig.prefix = machine.prefix
    with rig:
        async with rig.connect() as fleet:
            rollout = await fleet.rollout()
            await sh(rollout, f"(setsid {command} >/dev/null 2>&1 &); touch begun")
            await appears(rollout, "begun")
            assert until(runs) and set(machine.groups()) > before
            psutil.Process(rig.nodes[0].pid).kill()
            until(lambda: not runs() and set(machine.groups()) == before)


async def test_without_cgroups_the_node_says_so_and_still_keeps_limits(tmp_path):
    if os.geteuid():
        pytest.skip("needs root")
    rig = Rig(tmp_path, PROBE, servers_per_node=1, limits={"memory": "100MB", "processes": 5})
    # Such a node counts the whole machine's kills for memory, so it is shown a count that other programs cannot raise.
    script = 'umount -l /sys/fs/cgroup && cat /proc/vmstat >"$0" && mount --bind "$0" /proc/vmstat && exec "$@"'
    rig.prefix = ["unshare", "-m", "sh", "-c", script, tmp_path / "vmstat"]
    with rig:
        async with rig.connect() as fleet:
            node = (await fleet.status())["nodes"][0]
            assert node["sandbox"]["cgroups"] == "none" and "no cgroups" in node["notes"][0]
            async with fleet.rollout() as rollout:
                fault = await ended(rollout, python(rollout, f"import time; {HOLD.format(150)}; time.sleep(250)"))
            assert (type(fault), fault.reason) == (LimitExceeded, "memory")
            async with fleet.rollout() as rollout:
                fault = await ended(rollout, python(rollout, f"{THREADS.format(1100)}; time.sleep(250)"))
            assert (type(fault), fault.reason) == (LimitExceeded, "processes")
