import contextlib
import os
import subprocess
import sys
import threading

import psutil
import pytest

import envfleet
from envfleet.shell import programs
from observe.shell_helpers import ESCAPING_JOBS, gone
from support import until, write_files


@pytest.fixture
def shell(tmp_path):
    tools = envfleet.ShellTools()
    tools.workspace = tmp_path / "work space"
    tools.workspace.mkdir()
    return tools


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("echo out; echo err >&2; exit 3", "out\nerr\n[exit code 3]"),
        ("true", "[no output]"),
        ("cat; echo no input", "no input\n"),
        (r"printf 'caf\303\251 \377'", "café �"),
        ("kill -9 $$", "[killed by signal 9]"),
        ("cat <<'END' | wc -c | tr -d ' '\n" + "x" * 300_000 + "\nEND", "300001\n"),
    ],
    ids=["exit code", "silent", "stdin", "bad utf-8", "signal", "longer than an argument"],
)
def test_bash_reports_what_happened(shell, command, text):
    assert shell.bash(command) == text


def test_files_last_between_calls_and_shell_state_does_not(shell):
    shell.bash("mkdir sub; cd sub; export MARK=1; touch here")
    assert shell.bash('echo "$MARK"; ls sub') == "\nhere\n"


def test_long_output_keeps_both_ends_and_says_how_much_is_missing(shell):
    shell.shell_max_output = 12
    assert shell.bash("echo start; head -c 5000000 /dev/zero; echo; echo ended") == (
        "start\n\n[output limit reached: 5000001 bytes left out]\nended\n"
    )


@pytest.mark.parametrize("command", ["sleep 1000", "yes", "exec >&- 2>&-; sleep 1000", "trap '' TERM; sleep 1000"])
def test_the_model_cannot_raise_the_cap_on_timeouts(shell, command):
    shell.shell_max_timeout = 0.2
    with pytest.raises(TimeoutError, match=r"timed out after 0.2s.*\n.*lowered to the maximum, 0.2s"):
        shell.bash(command, timeout=1e9)


def test_the_default_timeout_applies(shell):
    shell.shell_timeout = 0.1
    with pytest.raises(TimeoutError, match=r"after 0.1s"):
        shell.bash("sleep 1000")


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_timeout_must_be_positive(shell, timeout):
    with pytest.raises(ValueError, match="positive"):
        shell.bash("true", timeout)


def test_a_call_leaves_no_job_thread_or_descriptor(shell):
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    job = shell.bash("sleep 1000 & echo $!")
    assert set(threading.enumerate()) <= threads
    assert psutil.Process().num_fds() <= descriptors
    until(lambda: gone(job))


def test_a_command_dies_with_its_server(shell):
    program = "import envfleet, pathlib; s = envfleet.ShellTools(); s.workspace = pathlib.Path.cwd(); s.bash(input())"
    with subprocess.Popen([sys.executable, "-c", program], cwd=shell.workspace, stdin=subprocess.PIPE) as server:
        server.stdin.write(b"sleep 1000 & echo $! > draft; mv draft pid; wait\n")
        server.stdin.close()
        until((shell.workspace / "pid").exists)
        server.kill()
    until(lambda: gone((shell.workspace / "pid").read_text()))


def test_read_pages_through_a_file(shell):
    shell.write("ü/a b.txt", "one\ntwo\nthree")
    assert shell.read("ü/a b.txt", limit=2) == "     1\tone\n     2\ttwo\n[output limit reached: go on with offset=3]"
    assert shell.read("ü/a b.txt", offset=3) == "     3\tthree"
    assert shell.read("ü/a b.txt", offset=4) == "[the file has fewer than 4 lines]"


def test_read_cuts_a_long_line_and_keeps_count(shell):
    shell.shell_max_output = 50
    shell.write("a", "x" * 200_000 + "\nnext\n")
    first = shell.read("a")
    assert len(first) < 200 and "line 1 is cut at 50 bytes" in first and "offset=2" in first
    assert shell.read("a", offset=2) == "     2\tnext"


def test_edit_changes_only_what_was_asked(shell):
    file = shell.workspace / "a"
    file.write_bytes(b"\xff one\r\ntwo\r\none\r\n")
    file.chmod(0o755)
    for old, complaint in [("one", "occurs 2 times"), ("three", "not found"), ("", "must not be empty")]:
        with pytest.raises(ValueError, match=complaint):
            shell.edit("a", old, "1")
    shell.edit("a", "one\ntwo", "one\n2")
    assert shell.edit("a", "one", "1", replace_all=True) == "Replaced 2 occurrences in a."
    assert file.read_bytes() == b"\xff 1\r\n2\r\n1\r\n"
    assert os.access(file, os.X_OK)


@pytest.mark.parametrize("path", ["../outside", "link", "ABSOLUTE"])
def test_file_tools_stay_in_the_workspace(shell, path):
    outside = shell.workspace.parent / "outside"
    outside.write_text("private")
    (shell.workspace / "link").symlink_to(outside)
    path = path.replace("ABSOLUTE", str(outside))
    for tool, args in [("read", [path]), ("write", [path, ""]), ("edit", [path, "p", ""]), ("search", ["p", path])]:
        with pytest.raises(PermissionError, match="outside the workspace"):
            getattr(shell, tool)(*args)
    assert shell.search("private") == "[no matches]"


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("missing", "missing: No such file"), ("pipe", "not a regular file"), (".", "a folder"), ("binary", "not a text")],
)
def test_unreadable_files_are_named_without_the_workspaces_path(shell, path, complaint):
    os.mkfifo(shell.workspace / "pipe")
    (shell.workspace / "binary").write_bytes(b"\0\1")
    with pytest.raises((OSError, ValueError), match=complaint) as caught:
        shell.read(path)
    assert str(shell.workspace) not in str(caught.value)


def test_search_is_sorted_and_takes_any_name_or_pattern_as_text(shell):
    files = {"b.py": "x = 12\n", "-a b.py": "\ny = 3\n", "sub/c.txt": "4 $(touch ran)\n", ".git/d": "5\n", "e": "6\0"}
    write_files(shell.workspace, files)
    assert shell.search(r"\d+") == "-a b.py:1:y = 3\nb.py:1:x = 12\nsub/c.txt:1:4 $(touch ran)\n"
    assert shell.search(r"\d\d", glob="**/*.py") == "b.py:1:x = 12\n"
    assert shell.search(r"\$\(touch ran\)", "sub/c.txt") == "sub/c.txt:1:4 $(touch ran)\n"
    assert shell.search("--help") == "[no matches]"
    with pytest.raises(ValueError, match="not valid"):
        shell.search("(")


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_search_finds_lines_that_are_not_utf8(shell, monkeypatch, locale):
    monkeypatch.setenv("LC_ALL", locale)
    (shell.workspace / "latin").write_bytes("naïve = 1\n".encode("latin-1"))
    (shell.workspace / "mixed").write_bytes(b"\xff\n" + "naïve = 2\n".encode())
    (shell.workspace / "utf8").write_bytes("naïve = 3\n".encode())
    (shell.workspace / "binary").write_bytes(b"na\xefve = 4\n\0")
    for pattern in (r"^na.*= \d", "naïve"):
        assert shell.search(pattern) == "utf8:1:naïve = 3\nlatin:1:na�ve = 1\nmixed:2:naïve = 2\n"


def test_search_takes_a_utf8_character_as_one(shell, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    shell.write("a", "é日🙂\n")
    assert shell.search("^...$") == "a:1:é日🙂\n"


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("/venv/bin:/usr/bin", "/venv/bin:/usr/bin"),
        ("/usr/local/bin:/usr/bin:/opt/tools", "/venv/bin:/usr/local/bin:/usr/bin:/opt/tools"),
        ("/opt/tools:/usr/bin/:/bin", "/opt/tools:/venv/bin:/usr/bin/:/bin"),
        ("/opt/tools", "/opt/tools:/venv/bin"),
        ("", "/venv/bin"),
    ],
)
def test_the_virtualenv_goes_just_before_the_systems_folders(path, wanted):
    assert programs.path_with("/venv/bin", path) == wanted


def test_the_tools_work_with_a_path_that_lacks_the_systems_folders(shell, monkeypatch):
    monkeypatch.setenv("PATH", "/opt/tools")
    assert shell.bash("echo $PATH > a; type -p python") == f"{os.path.dirname(sys.executable)}/python\n"
    assert shell.search("tools") == f"a:1:/opt/tools:{os.path.dirname(sys.executable)}\n"


@pytest.mark.parametrize("ending", ["sleep 1000", "kill -9 $$"])
def test_a_command_that_was_killed_is_dead_with_all_that_it_started(shell, ending):
    with pytest.raises(TimeoutError, match="was killed") if ending == "sleep 1000" else contextlib.nullcontext():
        assert shell.bash(f"{ESCAPING_JOBS}; {ending}", 0.5) == "[killed by signal 9]"
    pids = (shell.workspace / "pids").read_text().split()
    assert len(pids) == 4 and all(map(gone, pids))


def test_a_child_that_drops_its_mark_is_killed_too(shell):
    with pytest.raises(TimeoutError) as caught:
        shell.bash("(ulimit -Sx unlimited; exec setsid sleep 1000) & echo $!; wait", 0.3)
    assert gone(str(caught.value).split()[0])


def test_only_a_setsid_job_outlasts_a_command_that_ended(shell):
    shell.bash(ESCAPING_JOBS)
    left = [pid for pid in (shell.workspace / "pids").read_text().split() if not gone(pid)]
    try:
        with pytest.raises(TimeoutError):
            shell.bash("sleep 1000", 0.1)
        assert len(left) == 2 and not any(map(gone, left))
        assert os.getsid(0) not in [os.getsid(int(pid)) for pid in left]
    finally:
        for pid in left:
            psutil.Process(int(pid)).kill()
