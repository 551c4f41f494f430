"""The shell of a class that sets `shell_lasting`."""

import contextvars
import threading
from types import SimpleNamespace

import psutil
import pytest

import envfleet
from envfleet import calls
from envfleet.shell import bash, lasting, lasting_shell_of, shortages
from envfleet.shell.lasting import ENDED, RESTARTED
from observe.shell_helpers import ESCAPING_JOBS, gone
from support import until

TIMED_OUT = "[timed out after 0.1s, and was killed]"


class Lasting(envfleet.ShellTools):
    shell_lasting = True


@pytest.fixture
def shell(tmp_path):
    tools = Lasting()
    tools.workspace = tmp_path
    tools.bash("mkdir sub; cd sub; word=kept; declare -a list=(1 2); say() { echo $1; }; sleep 1000 & job=$!")
    yield tools
    lasting_shell_of(tools).close()


def time_out(shell, command, when):
    """The result of a command whose time is up once `when()` is true, however slow the machine is."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TimeoutError) as caught:
        patch.setattr(lasting, "Countdown", lambda *_: SimpleNamespace(expired=when))
        shell.bash(command, 0.1)
    return str(caught.value)


def has_its_state(shell):
    return shell.bash('say "${PWD##*/} $word ${list[1]}"; kill -0 $job') == "sub kept 2\n"


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("echo out; echo err >&2; (exit 3)", "out\nerr\n[exit code 3]"),
        ("cat; read line; echo no input", "no input\n"),
        ("true\nmissing", "bash: line 2: missing: command not found\n[exit code 127]"),
        ("nohup sleep 1000 &", "[no output]"),
        ("exec >/dev/null 2>&1; echo hidden", "[no output]"),
        ("break", "[no output]"),
        ("set -eu; fail() { (exit 4); echo no; }; for i in 1 2; do fail; done; echo no", "[exit code 4]"),
        ("(set -e; false; echo no); echo $?", "1\n"),
        ("IFS=x; read() { :; }; echo() { builtin echo $1; }; echo a\0b", "ab\n"),
        ("wc -c <<'END'\n" + "x" * 100_000 + "\nEND", "100001\n"),
    ],
    ids=["code", "stdin", "line", "nohup", "exec >", "break", "set -e", "subshell", "redefined", "longer than a pipe"],
)
def test_the_shell_keeps_its_state_through(shell, command, text):
    assert shell.bash(command) == text
    assert has_its_state(shell)


@pytest.mark.parametrize("command", ["echo 'open", 'echo "open', "echo $(", "if true; then", "fi"])
def test_a_syntax_error_is_a_result(shell, command):
    text = shell.bash(command)
    assert "bash: eval: " in text and "[exit code " in text
    assert has_its_state(shell)


def test_a_command_sees_the_exit_code_of_the_one_before(shell):
    assert shell.bash("(exit 3)") == "[exit code 3]"
    assert shell.bash("echo $?") == "3\n"
    assert shell.bash("trap 'echo failed' ERR; (exit 4)") == "failed\n[exit code 4]"
    assert shell.bash("# nothing") == "[no output]"
    assert shell.bash("echo $?") == "0\n"
    with pytest.raises(TimeoutError):
        shell.bash("sleep 1000", timeout=0.1)
    assert shell.bash("echo $?") == "1\n"


def test_strict_options_end_with_their_command(shell):
    shell.bash("set -eux")
    assert shell.bash("false; echo went on$unset") == "went on\n"


@pytest.mark.parametrize(
    "command",
    [
        "sleep 1000",
        "while :; do :; done",
        "until read line; do :; done",
        "inner() { while :; do :; done; touch after; }; outer() { inner; touch after; }; while :; do outer; done",
        "(sleep 1000; touch after) | cat",
        "set -e; out=$(sleep 1000)",
        "wait",
    ],
)
def test_the_shell_and_its_earlier_jobs_survive_a_timeout(shell, command):
    with pytest.raises(TimeoutError) as caught:
        shell.bash(f"{command}; touch after", 0.1)
    assert str(caught.value) == TIMED_OUT
    assert has_its_state(shell)
    assert not (shell.workspace / "sub" / "after").exists()


def test_a_command_that_times_out_before_it_has_begun_goes_no_further_than_its_first_step(shell):
    for _ in range(20):
        assert time_out(shell, "sleep 1000; echo > after", when=lambda: True) == TIMED_OUT
    assert has_its_state(shell)
    assert not (shell.workspace / "sub" / "after").exists()


@pytest.mark.parametrize("command", ["kill -URG $$; for i in 1; do :; done", "for i in 1 2; do kill -URG $$; done"])
def test_the_shell_survives_being_told_to_drop_a_command_at_the_head_of_a_for(shell, command):
    assert shell.bash(f"{command}; touch after") == "[no output]"
    assert has_its_state(shell)
    assert not (shell.workspace / "sub" / "after").exists()


def test_a_timeout_kills_all_of_its_command_and_nothing_that_an_earlier_job_starts_meanwhile(shell):
    shell.bash("(until [ -e pids ]; do sleep 0.01; done; setsid sleep 1000 & echo $! > spared) &")
    command = f"{ESCAPING_JOBS}; until [ -s spared ]; do sleep 0.01; done; echo > begun; wait"
    time_out(shell, command, when=(shell.workspace / "sub" / "begun").exists)
    pids = shell.bash("cat pids").split()
    assert len(pids) == 4 and all(map(gone, pids))
    assert not gone(shell.bash("cat spared"))


def test_a_shell_that_is_slow_to_leave_wait_tells_no_later_command_of_the_kills(shell, monkeypatch):
    monkeypatch.setattr(bash, "STOP_SECONDS", 60)
    process = psutil.Process(int(shell.bash("echo $$")))
    # The shell is stopped inside `wait`. An earlier job lets it go on a while after it was sent SIGURG.
    was_signalled = "grep -q 'ShdPnd:.*4.....$' /proc/$$/status"
    shell.bash(f"(until {was_signalled}; do sleep 0.01; done; sleep 0.1; kill -CONT $$) & disown")
    stop_it = "until [ -e begun ] && grep -q 'State:.S' /proc/$$/status; do sleep 0.01; done; kill -STOP $$"
    command = f"sleep 1000 & sleep 1000 & ({stop_it}; exec sleep 1000) & echo > begun; wait"
    time_out(shell, command, when=lambda: process.status() == psutil.STATUS_STOPPED)
    assert shell.bash("sleep 0; jobs -p") == shell.bash("echo $job")
    assert has_its_state(shell)


@pytest.mark.parametrize(
    ("command", "text"),
    [("exit 3", "[exit code 3]"), ("exec echo last", "last"), ("kill -9 $$", "[killed by signal 9]")],
)
def test_a_shell_that_ends_is_replaced_and_its_jobs_go_on(shell, command, text):
    job = shell.bash("echo $job")
    assert shell.bash(command) == f"{text}\n{ENDED}"
    assert shell.bash("echo $PWD $word") == f"{shell.workspace}\n"
    assert not gone(job)


@pytest.mark.parametrize("command", ["exec sleep 1000", "read line < pipe", "kill -STOP $$"])
def test_a_shell_that_cannot_drop_its_command_is_replaced(shell, monkeypatch, command):
    monkeypatch.setattr(bash, "STOP_SECONDS", 0.1)
    pid = shell.bash("mkfifo pipe; echo $$")

    def is_stuck():
        begun = (shell.workspace / "sub" / "begun").exists()
        return begun and psutil.Process(int(pid)).status() in (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED)

    assert time_out(shell, f"echo > begun; {command}", when=is_stuck) == f"{TIMED_OUT}\n{ENDED}"
    assert gone(pid) and shell.bash("echo $word") == "\n"


def test_the_next_result_tells_of_a_shell_that_died_between_calls(shell):
    pid = shell.bash("echo $$")
    psutil.Process(int(pid)).kill()
    until(lambda: gone(pid))
    assert shell.bash("echo new") == f"{RESTARTED}\nnew\n"


def test_a_job_that_prints_between_calls_is_not_held_up(shell):
    shell.bash("(until [ -e go ]; do sleep 0.01; done; head -c 200000 /dev/zero; echo last; touch done) &")
    (shell.workspace / "sub" / "go").touch()
    until((shell.workspace / "sub" / "done").exists)
    text = shell.bash("echo next")
    assert "bytes left out" in text and text.endswith("last\nnext\n")


def test_closing_leaves_no_process_thread_or_descriptor(tmp_path):
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    tools = Lasting()
    tools.workspace = tmp_path
    tools.bash(f"{ESCAPING_JOBS}; exit")
    tools.bash("echo $$ >> pids")
    lasting_shell_of(tools).close()
    assert all(map(gone, (tmp_path / "pids").read_text().split()))
    until(lambda: set(threading.enumerate()) <= threads and psutil.Process().num_fds() <= descriptors)
    with pytest.raises(RuntimeError, match="has ended"):
        tools.bash("true")


def test_a_stuck_shell_that_we_killed_is_not_taken_for_a_kill_for_memory(shell, monkeypatch):
    call = lasting_shell_of(shell).latest_call = calls.Call()
    shell.bash("mkfifo pipe")
    monkeypatch.setattr(bash, "STOP_SECONDS", 0.1)

    def cancel_once_begun():
        until((shell.workspace / "sub/began").exists)
        call.cancelled = True

    threading.Thread(target=cancel_once_begun).start()
    with pytest.raises(calls.CallInterrupted):
        shell.bash("trap '' URG; touch began; read line < pipe")
    call.answered = True
    kills = shortages.kills_for_memory()
    monkeypatch.setattr(shortages, "kills_for_memory", lambda: kills + 1)  # A neighbour has passed its limit.
    assert shell.bash("echo next") == f"{RESTARTED}\nnext\n"


def test_a_cancelled_call_starts_no_more_commands(shell):
    call, context = calls.Call(), contextvars.Context()
    context.run(calls.current.set, call)
    context.run(shell.bash, "touch before")
    call.cancelled = True
    with pytest.raises(calls.CallInterrupted):
        context.run(shell.bash, "touch after")
    assert shell.bash("ls") == "before\n"
