"""A command on a node that is frozen, or short of CPU, memory or disk."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

import envfleet
from envfleet import environment
from envfleet.shell import countdown, lasting_shell_of, shortages
from envfleet.shell.countdown import Sample, ThreadTimes, seconds_lost
from observe.shell_helpers import gone
from support import until

CPU = min(os.sched_getaffinity(0))


@pytest.fixture(params=[False, True], ids=["new shells", "lasting"])
def shell(request, tmp_path):
    tools = type("Tools", (envfleet.ShellTools,), {"shell_lasting": request.param})()
    tools.workspace, tools.rollout_id = tmp_path, "rollout"
    yield tools
    lasting_shell_of(tools).close()
    environment.noted_faults.clear()


@contextlib.contextmanager
def spinning_neighbours(count):
    command = ["taskset", "-c", str(CPU), "sh", "-c", "while :; do :; done"]
    neighbours = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


@contextlib.contextmanager
def overloaded(words):
    with pytest.raises(envfleet.RolloutLost, match=words) as caught:
        yield
    assert caught.value.reason == environment.noted_faults["rollout"].reason == "overloaded"


@pytest.mark.parametrize(
    ("cpu", "threads", "stalled", "lost"),
    [
        (0, [ThreadTimes()], 0, 0),
        (1, [ThreadTimes(1, 0, True)], 0, 0),
        (1, [ThreadTimes(1 / 60, 59 / 60, True)] * 60, 0, 0),
        (1, [ThreadTimes(1 / 60, 59 / 60, True)] * 60, 0.5, 0),
        (0.25, [ThreadTimes(0.25, 0.75, True)], 0, 0.75),
        (0.25, [ThreadTimes(0.25, 0.125)], 0, 0.125),
        (0, [ThreadTimes(0, 0, True)], 0, 1),
        (0, [ThreadTimes()], 0.75, 0.75),
    ],
    ids=[
        "asleep",
        "spinning",
        "its own threads wait",
        "its own threads hold up the watcher",
        "a shared CPU",
        "a short wait",
        "a wait that is not over",
        "frozen",
    ],
)
def test_the_time_that_a_command_lost_in_one_second(cpu, threads, stalled, lost):
    after = Sample(cpu, {str(number): thread for number, thread in enumerate(threads)})
    assert seconds_lost(Sample(0, {}), after, 1, stalled) == lost


@pytest.mark.slow
def test_a_starved_command_gets_the_time_that_it_lost(shell):
    work = "import time\nwhile time.process_time() < 0.15: pass\nprint('done')"
    with spinning_neighbours(7):
        assert shell.bash(f'taskset -c {CPU} {sys.executable} -S -c "{work}"', 0.7) == "done\n"


def test_an_endless_loop_on_a_shared_cpu_still_times_out(shell):
    with spinning_neighbours(2), pytest.raises(TimeoutError, match="was killed"):
        shell.bash(f"taskset -c {CPU} sh -c 'while :; do :; done'", 0.1)


def test_a_command_that_lost_too_much_time_is_killed_and_is_a_fault(shell, monkeypatch):
    monkeypatch.setattr(countdown, "MAX_ADDED_TIMES", 0)
    monkeypatch.setattr(countdown, "MAX_ADDED_SECONDS", 0.3)
    with spinning_neighbours(3), overloaded("no CPU to spare"):
        shell.bash(f"taskset -c {CPU} sh -c 'while :; do :; done' & echo $! > pid; wait", 2)
    assert gone((shell.workspace / "pid").read_text())


@pytest.mark.parametrize("command", ["kill -9 $$", "sh -c 'kill -9 $$'", "sh -c 'kill -9 $$'; echo went on"])
def test_a_kill_is_a_fault_only_while_the_kernel_kills_for_memory(shell, monkeypatch, command):
    assert "killed" in shell.bash(command).lower()
    monkeypatch.setattr(shortages, "kills_for_memory", iter(range(10)).__next__)
    assert shell.bash("echo unharmed; false") == "unharmed\n[exit code 1]"
    with pytest.raises(TimeoutError):
        shell.bash("sleep 1000", 0.05)
    with overloaded("out of memory"):
        shell.bash(command)


@pytest.mark.parametrize("shell", [True], indirect=True)
def test_a_lasting_shell_that_is_killed_for_memory_between_calls_is_a_fault(shell, monkeypatch):
    monkeypatch.setattr(shortages, "kills_for_memory", iter(range(10)).__next__)
    pid = int(shell.bash("echo $$"))
    os.kill(pid, signal.SIGKILL)
    until(lambda: gone(pid))
    with overloaded("out of memory"):
        shell.bash("true")


def test_no_space_is_a_fault_only_if_the_disk_is_full(shell, monkeypatch):
    assert "No space left on device" in shell.bash("echo > /dev/full")
    monkeypatch.setattr(shortages, "MIN_FREE_BYTES", 2**70)
    assert shell.bash("echo unharmed") == "unharmed\n"
    with overloaded("disk full"):
        shell.bash("echo > /dev/full")


def test_a_file_tool_that_finds_no_space_raises_a_fault(shell, monkeypatch):
    monkeypatch.setattr(shell, "_file", lambda _: type(shell.workspace)("/dev/full"))
    with overloaded("No space left on device"):
        shell.write("a", "text")


def test_a_shortage_is_found_among_an_errors_causes():
    def caused_by(cause):
        error = ValueError()
        error.__cause__ = cause
        return error

    for number in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
        group = ExceptionGroup("", [KeyError(), caused_by(OSError(number, ""))])
        assert environment.shortage_behind(caused_by(group)) == os.strerror(number)
    circle = caused_by(OSError(errno.ENOENT, ""))
    circle.__cause__.__cause__ = circle
    assert environment.shortage_behind(circle) is None
