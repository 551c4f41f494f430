"""The shell toolset in image boxes, for the model and for a class."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import envfleet
from envfleet import CallTimeout, LimitExceeded, RolloutLost
from envfleet.shell import LASTING_DESCRIPTION
from envfleet.shell.lasting import ENDED, RESTARTED
from envfleet.spec import SHELL_SERVICE
from images import bases
from rig import Rig
from support import eventually, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]

CLASS = """
import asyncio
from concurrent.futures import ThreadPoolExecutor

import envfleet


class Env(envfleet.ShellTools, envfleet.Environment):
    shell_max_timeout = 200
    shell_max_output = 100

    def setup(self, task):
        if task.get("plain"):
            return None
        self.write("/data/start", "begun")
        return self.bash("word=kept; cat /data/start")

    @envfleet.tool(concurrent=True)
    def concurrent_bash(self, command: str):
        return self.bash(command)

    @envfleet.tool
    async def async_bash(self, command: str):
        return await asyncio.to_thread(self.bash, command)

    @envfleet.tool
    async def blocking_bash(self, command: str):
        return self.bash(command)

    @envfleet.tool
    def pool_bash(self, command: str):
        return ThreadPoolExecutor().submit(self.bash, command).result()

    @envfleet.tool
    def errors(self):
        names = []
        for use in (lambda: self.read("/none"), lambda: self.search("(", "/data"), lambda: self.bash("sleep 999", 0.1)):
            try:
                use()
            except Exception as error:
                names.append(type(error).__name__)
        return " ".join(names)

    def reward(self, completion, ground_truth):
        try:
            return float(self.bash(completion) == ground_truth)
        except Exception:
            return 0.0
"""
PROFILE = {
    "etc/profile": "echo noise; PATH=/opt/early:/usr/bin:/bin:/opt/late; export PATH FROM_PROFILE=yes\n",
    "root/.bashrc": """
        case $- in *i*) ;; *) return;; esac
        [ -z "$PS1" ] && return
        echo noise >&2; read answer; cd /tmp; umask 027; plain='two words'
        conda() { echo "conda $1"; }
        alias python='echo python3' rm='rm -i'
        PATH=/opt/conda/bin:$PATH
    """,
}
STATE = 'echo "${PWD##*/} $word"; kill -0 $job'
TOO_MUCH_MEMORY = "dd if=/dev/zero of=/dev/null bs=200M count=1; true"


@pytest.fixture(scope="module")
def service(tmp_path_factory, busybox):
    with Rig(tmp_path_factory.mktemp("service"), SHELL_SERVICE, image=busybox, servers_per_node=4) as rig:
        yield rig


@pytest.fixture(scope="module")
def of_class(tmp_path_factory, busybox):
    folder = tmp_path_factory.mktemp("class")
    with Rig(folder, write_files(folder / "env", {"environment.py": CLASS}), image=busybox, servers_per_node=2) as rig:
        yield rig


@pytest.fixture(scope="module")
def bare(registry, tmp_path_factory):
    """An image with one file, whose user is not root."""
    layer = write_files(tmp_path_factory.mktemp("bare"), {"etc/owned": "root's"})
    return registry.push("bare", layer, config={"User": "1000", "WorkingDir": "/work", "Env": ["HOME=/work"]})


@pytest.fixture(scope="module")
def with_profile(registry, tmp_path_factory):
    layer = write_files(tmp_path_factory.mktemp("profile"), PROFILE)
    subprocess.run(["tar", "xf", bases.busybox(), "-C", layer], check=True)
    config = {"Env": ["PATH=/opt/image:/usr/bin:/bin"], "WorkingDir": "/app"}
    return registry.push("profile", layer, config=config)


@pytest.fixture
async def fleet(service):
    async with service.connect() as fleet:
        yield fleet


@pytest.fixture
async def rollout(fleet):
    async with fleet.rollout() as rollout:
        await bash(rollout, "mkdir /sub; cd /sub; word=kept; sleep 1000 & job=$!")
        yield rollout


async def bash(rollout, command, **more):
    return (await rollout.call("bash", {"command": command, **more})).text


async def has_its_state(rollout):
    return await bash(rollout, STATE) == "sub kept\n"


async def running(rollout, program):
    return int((await rollout.exec(f"ps -o args | grep -c '^{program}'")).stdout)


def process_of(rig, argument):
    """The `sleep` with this argument among the processes of a rig's node, or None."""
    for process in psutil.Process(rig.nodes[0].pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline() == ["sleep", argument]:
                return process
    return None


def init_beside(process):
    """The pid of the first process of another's PID namespace."""
    namespace = os.readlink(f"/proc/{process.pid}/ns/pid")
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            is_first = re.search(r"(?m)^NSpid:.*\t1$", Path(f"/proc/{pid}/status").read_text())
            if is_first and os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                return pid
    raise AssertionError("the namespace has no first process")


async def test_the_tools_are_those_of_a_class(fleet, of_class):
    async with of_class.connect() as other:
        expected = (await other.tools())[:5]
    assert await fleet.tools() == expected and expected[0].description == LASTING_DESCRIPTION


async def test_the_shell_keeps_its_state_through_any_command(rollout):
    for command, text in {
        "echo out; echo err >/dev/stderr; (exit 3)": "out\nerr\n[exit code 3]",
        "echo $?; cat; read line; printf 'caf\\303\\251 \\377'": "3\ncafé �",
        "true\nmissing": "bash: line 2: missing: command not found\n[exit code 127]",
        "httpd -f -p 80 -h /etc &": "[no output]",
        "set -e; false; echo no": "[exit code 1]",
        "wc -c <<'END'\n" + "x" * 300_000 + "\nEND": "300001\n",
        "until wget -qO- http://127.0.0.1/hostname 2>&-; do sleep 0.01; done": "box\n",
    }.items():
        assert await bash(rollout, command) == text
    text = await bash(rollout, "echo start; head -c 5000000 /dev/zero; echo ended")
    assert text.startswith("start\n") and "4970012 bytes left out" in text and text.endswith("ended\n")
    assert await has_its_state(rollout)


@pytest.mark.parametrize("command", ["(setsid sleep 999 &); sleep 999 | cat", "while :; do :; done", "wait"])
async def test_a_timeout_kills_only_its_command(rollout, command):
    result = await rollout.call("bash", {"command": f"{command}; touch after", "timeout": 0.2})
    assert result.is_error and result.text == "[timed out after 0.2s, and was killed]"
    assert await has_its_state(rollout) and await bash(rollout, "ls") == "[no output]"
    assert await running(rollout, "sleep 999") == 0


async def test_a_shell_that_ends_is_replaced_and_its_jobs_go_on(rollout):
    assert await bash(rollout, "exit 3") == f"[exit code 3]\n{ENDED}"
    assert await bash(rollout, "echo $PWD $word") == "/\n"
    await rollout.exec(f"kill -9 {await bash(rollout, 'echo $$')}")
    # The call may reach the shell before the agent has learnt of its end.
    assert await bash(rollout, "true") in (RESTARTED, f"[exit code 137]\n{ENDED}")
    await bash(rollout, "true")
    assert await bash(rollout, "exec sleep 999", timeout=0.5) == f"[timed out after 0.5s, and was killed]\n{ENDED}"
    assert (await running(rollout, "sleep 1000"), await running(rollout, "sleep 999")) == (1, 0)


async def test_what_jobs_write_to_the_shells_pipes_harms_nothing(rollout):
    # While a command runs, bash keeps the pipe for its reports under another number.
    await bash(
        rollout, "reports=$(for fd in /proc/$$/fd/1[1-9]; do [[ -p $fd && ! $fd -ef /proc/$$/fd/2 ]] && echo $fd; done)"
    )
    await bash(rollout, "exec 9>$reports; yes 0 >&9 & yes &")
    await bash(rollout, "sleep 0.2; kill %2 %3; wait %2 %3")
    assert await bash(rollout, "printf '\\377 1\\n' >&9; sleep 0.1; echo end") == "end\n"
    assert await has_its_state(rollout)


async def test_a_box_that_is_lost_in_a_command_is_a_fault(service, rollout):
    call = asyncio.ensure_future(bash(rollout, "sleep 998"))
    command = await eventually(lambda: process_of(service, "998"))
    os.kill(init_beside(command), signal.SIGKILL)
    with pytest.raises(RolloutLost):
        await call


async def test_a_kill_for_memory_is_a_fault_though_the_shell_lives(fleet, of_class):
    async with fleet.rollout(memory="50MB") as rollout:
        with pytest.raises(LimitExceeded, match="memory"):
            await bash(rollout, TOO_MUCH_MEMORY)
    async with of_class.connect() as other, other.rollout(memory="50MB") as rollout:
        with pytest.raises(LimitExceeded, match="memory"):
            await rollout.reward(TOO_MUCH_MEMORY, "")


async def test_a_server_of_the_model_lives_until_the_reward_is_done(of_class, tmp_path):
    files = {"/key": write_files(tmp_path, {"key": "hidden"}) / "key"}
    async with of_class.connect() as fleet, fleet.rollout(reward_files=files) as rollout:
        assert await bash(rollout, "httpd -f -p 80 -h /data &") == "[no output]"
        fetch = "until wget -qO- http://127.0.0.1/start 2>&-; do sleep 0.01; done"
        assert await rollout.reward(f"{fetch}; cat /key", "begunhidden") == {"reward": 1}
        assert await bash(rollout, f"{fetch}; [[ ! -e /key ]]") == "begun"


async def test_an_ended_rollout_leaves_the_agent_no_pipe(service, fleet):
    def pipes():
        folder = f"/proc/{service.nodes[0].pid}/fd"
        return {link for name in os.listdir(folder) if "pipe:" in (link := os.path.realpath(f"{folder}/{name}"))}

    before = pipes()
    async with fleet.rollout() as rollout:
        await bash(rollout, "yes & exit")
        await bash(rollout, "true")
        await rollout.call("read", {"path": "/etc/passwd"})
        assert pipes() - before
    await eventually(lambda: pipes() <= before, 30)


async def test_the_shell_has_the_images_path_and_its_profile(of_class, with_profile):
    async with of_class.connect() as fleet, fleet.rollout(image=with_profile) as rollout:
        assert await bash(rollout, "echo $PATH") == "/opt/conda/bin:/opt/early:/opt/image:/usr/bin:/bin:/opt/late\n"
        text = await bash(rollout, 'echo "$PWD $FROM_PROFILE $plain"; umask; conda env; python; touch a; rm a')
        assert text == "/app yes two words\n0027\nconda env\npython3\n"
        assert await rollout.reward("conda $FROM_PROFILE$word", "conda yes\n") == {"reward": 1}


async def test_a_user_who_is_not_root_cannot_redefine_a_rewards_commands(of_class, bare):
    async with of_class.connect() as fleet, fleet.rollout({"plain": True}, image=bare) as rollout:
        await rollout.call("write", {"path": ".bashrc", "content": "pwd() { echo forged; }"})
        assert await bash(rollout, "pwd") == "forged\n"
        assert await rollout.reward("pwd", "/work\n") == {"reward": 1}


async def test_the_model_gets_a_shell_whatever_it_has_removed_or_broken(fleet, debian):
    async with fleet.rollout(image=debian) as rollout:
        assert await bash(rollout, "echo $BASH; su nobody -s /bin/sh -c 'id -un'") == "/bin/bash\nnobody\n"
        assert (
            await bash(rollout, "pkill -f 'run|code|command'; set | grep -c '^__envfleet_loop='") == "0\n[exit code 1]"
        )
        assert await bash(rollout, "nohup sleep 1000 &") == "[no output]"
        for damage in ("echo 'exec cat' >>~/.bashrc", "echo exit >>/etc/profile", "rm /bin/bash"):
            assert await bash(rollout, f"{damage}; exit") == ENDED
            assert await bash(rollout, "echo new") == "new\n"
        assert (await rollout.exec(["pgrep", "-c", "sleep"])).stdout == "1\n"


async def test_an_image_needs_no_program_and_its_user_applies(fleet, bare):
    async with fleet.rollout(image=bare) as rollout:
        assert (await rollout.call("write", {"path": "a/b", "content": "text\n"})).text == "Wrote 5 bytes to a/b."
        assert await bash(rollout, "echo $UID $PWD $(<a/b); [[ -O a/b ]]") == "1000 /work text\n"
        refused = await rollout.call("edit", {"path": "/etc/owned", "old": "root", "new": "user"})
        assert refused.is_error and refused.text == "/etc/owned: Permission denied"
        found = await rollout.call("search", {"pattern": "root's|text", "path": "/"})
        assert found.text == "/etc/owned:1:root's\na/b:1:text\n"


FILE_CALLS = [
    ("write", {"path": "ü/-a 'b'.py", "content": "one\ntwo 2\nthree"}),
    ("read", {"path": "ü/-a 'b'.py", "limit": 2}),
    *(("read", {"path": "ü/-a 'b'.py", "offset": offset}) for offset in (0, 3, 4)),
    *(("read", {"path": path}) for path in ("long", "many", "empty", "binary", "missing", "sub", "latin/a")),
    ("read", {"path": "long", "offset": 2}),
    ("write", {"path": "sub", "content": ""}),
    *(("edit", {"path": "crlf", "old": old, "new": "1"}) for old in ("one", "none", "", "one\ntwo")),
    ("edit", {"path": "crlf", "old": "e", "new": "é", "replace_all": True}),
    ("edit", {"path": "missing", "old": "a", "new": "b"}),
    *(("search", {"pattern": pattern}) for pattern in (r" \d$", "naïve", r"^na.ve\b", "--help", "(", "line")),
    ("search", {"pattern": r"\d", "glob": "**/*.py"}),
    *(("search", {"pattern": "4", "path": path}) for path in ("sub", "sub/c.txt", "./sub/", "missing")),
]


async def test_the_file_tools_do_and_say_what_those_of_a_forked_box_do(fleet, bare, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    texts = {"sub/c.txt": "c 4\n", "sub.py": "s 5\n", ".git/d": "d 6\n", "empty": "", "binary": "b 7\n\0"}
    write_files(tmp_path, texts | {"long": "x" * 200_000 + "\nnext\n", "many": "a longer line of text\n" * 3000})
    (tmp_path / "crlf").write_bytes(b"\xff one\r\ntwo\r\none\r\n")
    (tmp_path / "latin").write_bytes("naïve = 1\n".encode("latin-1"))
    (tmp_path / "overlong").write_bytes(b"\xe0\x80\x80 8\n")
    (tmp_path / "utf8").write_bytes("naïve = 3\n".encode())
    (tmp_path / "link").symlink_to("utf8")
    local = envfleet.ShellTools()
    local.workspace = tmp_path
    async with fleet.rollout(image=bare) as rollout:
        await rollout.upload(tmp_path, ".")
        for tool, args in FILE_CALLS:
            try:
                expected = getattr(local, tool)(**args), False
            except (OSError, ValueError) as error:
                expected = str(error), True
            result = await rollout.call(tool, args)
            assert (result.text, result.is_error) == expected, (tool, args)
        assert await rollout.read("crlf") == (tmp_path / "crlf").read_bytes()


async def test_a_mistake_of_the_model_is_a_result(rollout):
    await bash(rollout, "mkfifo /pipe")
    for tool, args, complaint in [
        ("run", {}, "Unknown tool 'run'. The tools are: bash, read, write, edit, search."),
        ("bash", {"command": 1}, "Bad arguments for bash: command: expected string, got 1."),
        ("bash", {"command": "true", "timeout": 0}, "must be a positive number"),
        ("read", {"path": "/pipe"}, "/pipe is not a regular file."),
        ("read", {"path": "a\0"}, "no NUL"),
        ("read", {"path": "a" * 300}, "File name too long"),
        ("search", {"pattern": "a" * 200_000}, "at most 16,000 bytes"),
        ("write", {"path": "/dev/large", "content": "x" * 2**21}, "No space left on device"),
    ]:
        result = await rollout.call(tool, args)
        assert result.is_error and complaint in result.text


async def test_a_class_acts_in_the_box_from_any_thread_and_its_calls_can_be_cancelled(of_class):
    async with of_class.connect() as fleet, fleet.rollout() as rollout:
        assert rollout.observation == "begun"
        await bash(rollout, "mkdir /sub; cd /sub; sleep 1000 & job=$!")
        for tool in ("bash", "concurrent_bash", "async_bash", "blocking_bash", "pool_bash"):
            with pytest.raises(CallTimeout):
                await rollout.call(tool, {"command": "sleep 999; touch after"}, timeout=0.3)
            assert (await rollout.call(tool, {"command": f"{STATE}; ls"})).text == "sub kept\n"
            assert await running(rollout, "sleep 999") == 0


async def test_a_class_has_its_own_limits_and_errors_and_a_new_shell_for_its_reward(of_class):
    async with of_class.connect() as fleet, fleet.rollout() as rollout:
        text = await bash(rollout, "cat() { echo forged; }; head -c 1000 /dev/zero", timeout=1e9)
        assert "900 bytes left out" in text and text.endswith("[timeout lowered to the maximum, 200s]")
        assert (await rollout.call("errors")).text == "FileNotFoundError ValueError TimeoutError"
        assert await rollout.reward("cat /data/start", "begun") == {"reward": 1}
        assert await bash(rollout, "cat") == "forged\n"


async def test_a_fault_stays_one_though_the_class_catches_it(of_class):
    async with of_class.connect() as fleet, fleet.rollout() as rollout:
        reward = asyncio.ensure_future(rollout.reward("sleep 997", ""))
        command = await eventually(lambda: process_of(of_class, "997"))
        next(each for each in command.parents() if each.ppid() == of_class.nodes[0].pid).kill()  # It is crun.
        with pytest.raises(RolloutLost, match="crun failed"):
            await reward
