"""Commands that overlap, and a controller that is stopped, killed or out of disk."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import envfleet
from envfleet.controller import control, store
from envfleet.controller.commands import CommandQueue, Scale
from envfleet.controller.record import load
from envfleet.specfile import load_spec
from envfleet.system.process import ProcessId
from small_disk import small_disk
from support import cli, until, write_files

slow = pytest.mark.slow
SPAWNER = """
import os, signal, sys
from pathlib import Path
from envfleet.system.process import spawn

def record(process):
    print(process.pid, process.born, flush=True)
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)

folder = Path(sys.argv[1])
spawn("agent", [folder / "ran"], folder / "log", {"PYTHONPATH": str(folder)}, note_id=record)
"""


def assert_called_off(site, up):
    _, errors = up.communicate(timeout=120)
    assert up.returncode == 1 and "Nothing was launched" in errors
    ended = load("demo", ended=True)
    assert not site.billing() and not store.names() and not (ended and ended.rentals)
    assert not site.processes()


def test_down_calls_off_a_launch_that_is_being_priced(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "slow_pricing"), prepend=os.pathsep)
    up = site.start("-m", "envfleet", "up", site.rented(), "-y")
    until((site.folder / "pricing").exists)
    said = cli("down", "demo").stdout
    (site.folder / "priced").touch()
    assert "Fleet demo is down" in said
    assert_called_off(site, up)


def test_down_calls_off_a_launch_that_waits_for_consent(site):
    ours, theirs = pty.openpty()
    try:
        up = site.start("-m", "envfleet", "up", site.rented(), stdin=theirs)
        shown = b""
        while b"Launch? [y/N]" not in shown:
            more = os.read(up.stderr.fileno(), 4096)
            assert more, shown
            shown += more
        said = cli("down", "demo").stdout
        os.write(ours, b"y\n")
        assert "Fleet demo is down" in said
        assert_called_off(site, up)
    finally:
        os.close(ours)
        os.close(theirs)


@contextlib.contextmanager
def controller_stopped():
    controller = load("demo").controller
    controller.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        controller.signal(signal.SIGCONT)


@slow
async def test_a_controller_that_stalls_past_the_idle_timeout_does_not_end_a_busy_fleet(site):
    async with envfleet.launch(site.spec(idle_timeout=8)) as fleet, fleet.rollout() as rollout:
        with controller_stopped():
            for _ in range(11):
                await rollout.call("add", {"n": 1})
                await asyncio.sleep(1)
        await asyncio.to_thread(cli, "scale", "demo", 1)  # Its answer shows that the controller has run again.
        assert await rollout.reward("", 11) == {"match": 1.0} and load("demo").phase == "serving"


def queued(site, *args):
    """Start a command, and return when the stopped controller has it in its queue."""
    queue = CommandQueue(store.folder("demo"))
    before, command = len(queue.waiting()), site.start("-m", "envfleet", *args)
    until(lambda: len(queue.waiting()) > before or command.poll() is not None)
    return command


def assert_succeed(*commands):
    for command in commands:
        _, errors = command.communicate(timeout=200)
        assert command.returncode == 0, errors


def factors_served(nodes):
    """What adding 1 gives in every slot of the fleet."""
    with envfleet.sync.connect("demo") as fleet, contextlib.ExitStack() as stack:
        until(lambda: [node["state"] for node in fleet.status()["nodes"]] == ["ready"] * nodes)
        rollouts = [stack.enter_context(fleet.rollout()) for _ in range(2 * nodes)]
        return {rollout.call("add", {"n": 1}).structured for rollout in rollouts}


@slow
def test_an_update_and_a_scale_just_after_it_both_take_effect(site):
    cli("up", site.spec())
    site.environment(factor=10)
    with controller_stopped():
        commands = queued(site, "up", site.file), queued(site, "scale", "demo", 2)
    assert_succeed(*commands)
    assert factors_served(nodes=2) == {10}


@slow
@pytest.mark.parametrize("last", [100, 1], ids=["onwards", "back to the first"])
def test_of_two_updates_back_to_back_the_later_is_served(site, last):
    cli("up", site.spec())
    commands = []
    with controller_stopped():
        for factor in (10, last):
            site.environment(factor=factor)
            commands.append(queued(site, "up", site.file))
    assert_succeed(*commands)
    assert factors_served(nodes=1) == {last}


@pytest.mark.parametrize("spawner", ["killed", "alive"])
def test_a_spawned_process_runs_only_if_it_was_put_on_record(tmp_path, spawner):
    write_files(tmp_path, {"agent.py": "import sys; open(sys.argv[1], 'w')"})
    done = subprocess.run([sys.executable, "-c", SPAWNER, tmp_path, spawner], capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if spawner == "killed" else 0), done.stderr
    pid, born = done.stdout.split()
    until(lambda: not ProcessId(int(pid), float(born)).alive())
    assert (tmp_path / "ran").exists() == (spawner == "alive")


@pytest.fixture
def on_full_disk(site):
    """Runs a command on a fleet whose home has filled up since its launch. Gives it with the fleet's status."""

    def run(*args):
        command = [*disk.prefix, sys.executable, "-m", "envfleet", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    with small_disk(site.home, "16m") as disk:
        try:
            assert (done := run("up", site.rented(), "-y")).returncode == 0, done.stderr
            status = json.loads(run("status", "demo", "--json").stdout)
            disk.fill()
            yield run, status
        finally:
            disk.free()
            run("down", "demo", "--forget")


@slow
def test_with_its_disk_full_the_controller_restarts_the_balancer(on_full_disk):
    run, before = on_full_disk
    ProcessId.of(before["balancer"]["pid"]).signal(signal.SIGKILL)

    def serves_again():
        status = json.loads(run("status", "demo", "--json").stdout or "{}")
        return status.get("slots") == 2 and status["balancer"] != before["balancer"] and status

    assert until(serves_again)["url"] == before["url"]


@slow
@pytest.mark.parametrize("controller", ["alive", "killed"])
def test_down_works_with_the_disk_full(site, on_full_disk, controller):
    run, status = on_full_disk
    assert site.billing() == ["n1"]
    if controller == "killed":
        ProcessId.of(status["controller"]["pid"]).signal(signal.SIGKILL)
    done = run("down", "demo")
    assert done.returncode == 0 and not site.billing(), done.stderr
    assert "No fleet named demo" in run("down", "demo").stdout
    until(lambda: not [command for command in site.processes() if sys.executable in command])


async def test_down_stops_a_launch_that_is_still_removing_the_last_fleet_of_its_name(site, monkeypatch):
    async def remove_old_fleet_while_the_user_runs_down(self, **_):
        await asyncio.to_thread(cli, "down", "demo", check=False)

    monkeypatch.setattr(control, "load", lambda name: SimpleNamespace(orphaned=True, created=0))
    monkeypatch.setattr(control.Control, "down", remove_old_fleet_while_the_user_runs_down)
    with pytest.raises(envfleet.LaunchError, match="Nothing was launched"):
        await control.Control("demo").start(load_spec(site.rented()), owned=True)
    assert not site.billing() and not store.names()


async def test_a_launch_waits_for_the_lock_of_a_fleet_that_has_just_ended(site):
    lock = store.lock("demo")  # As its controller holds it, between archiving the record and exiting.
    asyncio.get_running_loop().call_later(0.3, lock.close)
    record = await control.Control("demo").start(load_spec(site.spec()), owned=True)
    assert load("demo").created == record.created
    await control.Control("demo").down()


def test_a_command_that_cannot_be_read_holds_up_the_queue_and_raises_nothing(tmp_path):
    queue = CommandQueue(tmp_path)
    queue.put(Scale(2, 5))
    (tmp_path / "commands" / "1.json").mkdir()
    assert queue.waiting() == []
    (tmp_path / "commands" / "1.json").rmdir()
    assert queue.waiting() == [Scale(2, 5)]


def test_a_forked_worker_does_not_keep_its_parents_lock(site):
    script = """
import os, sys
from envfleet.controller import control, store
started, wait_for_parent = os.pipe(), os.pipe()
with store.lock("demo"):
    if not os.fork():
        os.close(wait_for_parent[1])
        os.write(started[1], b".")
        os.read(wait_for_parent[0], 1)
        os._exit(0)
    os.read(started[0], 1)
print(store.lock("demo") is not None)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
