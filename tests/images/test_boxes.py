"""Image boxes, through a real node and balancer."""

import asyncio
import contextlib
import errno
import os
import platform
import subprocess
from pathlib import Path

import psutil
import pytest

from envfleet import LimitExceeded, RewardError, RolloutLost, SpecError, Unauthorized, WorkspaceError
from envfleet.isolation.hierarchy import position
from envfleet.runtimes.image.orphans import UNCLAIMED_SECONDS
from envfleet.spec import SHELL_SERVICE
from envfleet.wire import messages
from images import bases
from rig import Rig, ask
from support import eventually, until, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]

GRADER = """
import envfleet
from envfleet.shell import ShellTools


class Grader(ShellTools, envfleet.Environment):
    def setup(self, task):
        return self.bash("cat /data/start.txt") if task else None

    def reward(self, completion, ground_truth):
        return float(self.bash(completion).strip() == ground_truth)
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory, busybox):
    limits = {"processes": 40, "workspace": "64MB"}
    with Rig(tmp_path_factory.mktemp("rig"), SHELL_SERVICE, image=busybox, servers_per_node=8, limits=limits) as rig:
        yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect(token=rig.token()) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def grader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grader")
    write_files(folder / "env", {"environment.py": GRADER})
    with Rig(folder / "rig", folder / "env", servers_per_node=2, secrets=["PATH"], envs={"SHOWN": "yes"}) as rig:
        yield rig


async def output(rollout, command, **options):
    done = await rollout.exec(command, **options)
    assert (done.exit_code, done.stderr) == (0, ""), done
    return done.stdout


async def test_a_command_gives_its_streams_and_its_code(fleet):
    async with fleet.rollout() as rollout:
        line = "cat; pwd; echo $A >/dev/stderr; id -u; exit 3"
        done = await rollout.exec(line, cwd="/tmp", env={"A": "é"}, stdin=b"in\xff\n", user="nobody")
        assert (done.stdout, done.stderr, done.exit_code, done.timed_out) == (
            "in\ufffd\n/tmp\n65534\n",
            "é\n",
            3,
            False,
        )
        assert await output(rollout, ["echo", "$HOME", "a  b"]) == "$HOME a  b\n"
        assert (await rollout.exec("kill -9 $$")).exit_code == 137
        assert (await rollout.exec("exit 255")).exit_code == 255


async def test_a_command_that_cannot_start_is_a_result(fleet):
    async with fleet.rollout() as rollout:
        await output(rollout, "echo junk >/junk; chmod +x /junk; printf '#!/absent\\n' >/script; chmod +x /script")
        for command in ("/script", "/junk"):
            done = await rollout.exec([command])
            assert done.exit_code and done.stderr, done
        for command, code in (("absent", 127), ("/absent", 127), ("/etc/passwd", 126), ("/tmp", 126)):
            done = await rollout.exec([command])
            assert (done.exit_code, command in done.stderr) == (code, True), done
        done = await rollout.exec("true", cwd="/absent")
        assert done.exit_code and done.stderr.count("/absent") == 1, done
        with pytest.raises(SpecError, match="no user 'ghost'"):
            await rollout.exec("true", user="ghost")
        with pytest.raises(SpecError, match="128 KiB"):
            await rollout.exec("#" * 2**17)
        assert await output(rollout, "id -u; id -g", user="1234:55") == "1234\n55\n"


async def test_a_timeout_kills_only_its_own_command(fleet):
    async with fleet.rollout() as rollout:
        await output(rollout, "(while :; do echo on; sleep 0.05; done) & sleep 1001 &")
        done = await rollout.exec("echo begun; (setsid sleep 1002 &); sleep 1003", timeout=0.5)
        assert done.timed_out
        listed = await output(rollout, "ps")
        assert "sleep 1001" in listed and "while" in listed
        assert "1002" not in listed and "1003" not in listed


async def test_long_output_keeps_its_start_and_its_end(fleet):
    async with fleet.rollout() as rollout:
        text = await output(rollout, "echo first; yes | head -c 20000000; echo last")
        assert text.startswith("first\n") and text.endswith("last\n") and "bytes left out" in text
        assert 16 * 2**20 <= len(text) < 17 * 2**20


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names system calls by number")
async def test_the_filter_goes_by_the_call_and_by_its_arguments(fleet, debian):
    calls = {
        "39": 0,  # getpid
        "321, 0, 0, 0": errno.EPERM,  # bpf
        "435, 0, 0": errno.ENOSYS,  # clone3
        "56, 0x10000000, 0": errno.ENOSYS,  # clone, with a new user namespace
        "135, 8": 0,  # personality, with a value that is listed
        "135, 0x40000": errno.ENOSYS,
    }
    async with fleet.rollout(image=debian) as rollout:
        for call, error in calls.items():
            done = await rollout.exec(["perl", "-e", f"print syscall({call}) < 0 ? $! + 0 : 0"])
            assert done.stdout == str(error), call


async def test_root_inside_is_nobody_outside(fleet, rig):
    async with fleet.rollout() as rollout, fleet.rollout() as neighbour:
        await output(rollout, "touch /mine; chown 5:6 /mine; mv /root /moved; sleep 1004 &")
        assert await output(rollout, "id -u; stat -c %u:%g /mine /bin/busybox") == "0\n5:6\n0:0\n"
        assert int((await output(rollout, "cat /proc/self/uid_map")).split()[1]) > 2**30
        filtered = "grep -h Seccomp: /proc/self/status /proc/1/status"
        assert await output(rollout, filtered) == await output(rollout, filtered, user="nobody") == "Seccomp:\t2\n" * 2
        assert (await rollout.call("bash", {"command": filtered})).text.split().count("2") == 2
        for refused in ("unshare -U true", "mount -t tmpfs x /tmp", "mknod /null c 1 3", "touch /.envfleet/x"):
            assert (await rollout.exec(refused)).exit_code, refused
        assert (await neighbour.exec("test -e /mine")).exit_code == 1
        assert "1004" not in await output(neighbour, "ps")
        assert str(rig.folder) not in Path("/proc/self/mountinfo").read_text()


async def test_each_box_has_its_own_ports(fleet):
    async def serve(word):
        async with fleet.rollout() as rollout:
            await output(rollout, f"echo {word} >/tmp/word; httpd -p 22 -h /tmp")
            return await output(rollout, "wget -qO- http://127.0.0.1:22/word")

    assert await asyncio.gather(serve("one"), serve("two")) == ["one\n", "two\n"]


async def test_a_box_sees_the_cores_that_it_was_given(fleet):
    async with fleet.rollout(cpus=0.5) as rollout:
        assert await output(rollout, "nproc; cat /sys/devices/system/cpu/online") == "1\n0-0\n"
    async with fleet.rollout() as rollout:
        assert int(await output(rollout, "nproc")) == len(os.sched_getaffinity(0))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
async def test_busy_boxes_on_one_core_are_moved_apart(fleet):
    async def cores_of(rollout, pid="self"):
        return await output(rollout, f"grep Cpus_allowed_list /proc/{pid}/status")

    async def are_apart():
        return await cores_of(first, loops[0]) != await cores_of(second, loops[1])

    async with fleet.rollout(cpus=1) as first:
        while await cores_of(second := await fleet.rollout(cpus=1)) != await cores_of(first):
            await second.close()
        loops = [int(await output(each, "while :; do :; done & echo $!")) for each in (first, second)]
        await eventually(are_apart)
        assert await output(first, "nproc") == await output(second, "nproc") == "1\n"
        await second.close()


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("(head -c 200m /dev/zero | sort) || true", "memory"),
        ("head -c 200m /dev/zero >/dev/shm/big || true", "memory"),
        ("for n in $(seq 60); do sleep 100 & done", "processes"),
        ("for n in $(seq 20); do dd if=/dev/zero of=/big$n bs=1M count=5 conv=fsync; done; sleep 100", "workspace"),
    ],
)
async def test_a_limit_is_a_fault(fleet, command, reason):
    async with fleet.rollout(memory="50MB") as rollout, fleet.rollout(memory="50MB") as neighbour:
        honest = "until [ -e /done ]; do seq 9999 | sort >/sorted || exit; sleep 0.05; done; wc -l </sorted"
        await output(neighbour, "seq 9999 >/sorted")
        working = asyncio.ensure_future(output(neighbour, honest))
        with pytest.raises(LimitExceeded) as raised:
            await rollout.exec(command.replace("200m", "200000000"))
        assert raised.value.reason == reason
        await neighbour.write("/done", "")
        assert await working == "9999\n"


def family(rig):
    """The agent's inits, and its processes that are not reaped."""
    inits, zombies = [], []
    for process in psutil.Process(rig.nodes[0].pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE:
                zombies.append(process)
            elif process.cmdline()[-1:] == ["init"]:
                inits.append(process)
    return inits, zombies


@pytest.mark.parametrize("victim", ["init", "crun"])
async def test_a_box_whose_own_process_is_killed_is_a_fault_and_is_reaped(fleet, rig, victim):
    async with fleet.rollout() as rollout:
        sleeping = asyncio.ensure_future(rollout.exec("sleep 1006"))
        agent = psutil.Process(rig.nodes[0].pid)
        [command] = await eventually(lambda: running(agent, "sleep 1006"))
        [init], _ = family(rig)
        [crun] = [each for each in command.parents() if each.ppid() == agent.pid]
        {"init": init, "crun": crun}[victim].kill()
        with pytest.raises(RolloutLost):
            await sleeping
    await eventually(lambda: family(rig) == ([], []), timeout=UNCLAIMED_SECONDS / 2)


def running(agent, line):
    found = []
    for process in agent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()) == line:
                found.append(process)
    return found


async def test_root_cannot_end_its_box_by_a_signal(fleet):
    async with fleet.rollout() as rollout:
        await rollout.exec("for number in $(seq 64); do kill -$number 1; done; kill -9 -1")
        await output(rollout, "(sleep 0.05 &); sleep 0.3")
        assert "Z" not in await output(rollout, "ps -o stat")


async def test_background_jobs_count_in_their_nodes_figures(fleet):
    async def held():
        return (await ask(fleet, messages.GetStats(), "n0")).memory_bytes

    async with fleet.rollout() as rollout:
        before = await held()
        await output(rollout, "(x=$(yes | head -c 60000000); touch /held; sleep 1007; :) >/dev/null &")
        await output(rollout, "until [ -e /held ]; do sleep 0.05; done")
        assert await held() > before + 40_000_000


async def test_files_go_by_the_paths_of_the_box(fleet, tmp_path):
    write_files(tmp_path / "tree", {"a/b.txt": "b", "run.sh": "echo ran", "large": "x" * 3_000_000})
    (tmp_path / "tree/run.sh").chmod(0o755)
    (tmp_path / "tree/link").symlink_to("a/b.txt")
    os.link(tmp_path / "tree/large", tmp_path / "tree/a/same")
    (tmp_path / "secret").write_text("the node's")
    async with fleet.rollout() as rollout:
        await rollout.upload(tmp_path / "tree", "/srv/tree")
        await rollout.upload(tmp_path / "tree", "/srv/tree")
        await rollout.write("relative.txt", "here")
        checks = "/srv/tree/run.sh; cat /srv/tree/link /relative.txt; stat -c ' %h %u' /srv/tree/large"
        assert await output(rollout, checks) == "ran\nbhere 2 0\n"
        await rollout.download("/srv/tree", tmp_path / "back")
        assert subprocess.run(["diff", "-r", "--no-dereference", tmp_path / "tree", tmp_path / "back"]).returncode == 0

        await output(rollout, f"ln -s {tmp_path} /out; ln -s ../../../../..{tmp_path} /up; ln -s /proc/1/root /magic")
        await output(rollout, "ln -s /etc/passwd /users; mkfifo /pipe")
        assert await rollout.read("/users") == (await output(rollout, "cat /etc/passwd")).encode()
        for path in (
            "/out/secret",
            "/up/secret",
            f"/../..{tmp_path}/secret",
            f"/magic{tmp_path}/secret",
            "/proc/kallsyms",
            "/pipe",
        ):
            with pytest.raises(WorkspaceError):
                await rollout.read(path)
        await rollout.write("/out/secret", "the box's")
        assert (tmp_path / "secret").read_text() == "the node's"
        with pytest.raises(WorkspaceError, match="whole root"):
            await rollout.download("/", tmp_path / "all")


async def test_the_image_says_who_runs_where_with_what(fleet, registry):
    entrypoint = ["sh", "-c", 'echo "$WORD" >/tmp/word; httpd -p 8080 -h /tmp; exec "$@"', "sh"]
    config = {"User": "nobody", "WorkingDir": "/work/here", "Env": ["WORD=up", "PATH=/bin"], "Entrypoint": entrypoint}
    image = await asyncio.to_thread(registry.push, "configured", bases.busybox(), config=config)
    async with fleet.rollout(image=image) as rollout:
        await rollout.write("new/file", "x")
        line = "id -un; pwd; stat -c %U new/file; wget -qO- http://127.0.0.1:8080/word"
        assert await output(rollout, line) == "nobody\n/work/here\nnobody\nup\n"
        assert (await rollout.exec("touch /etc/x")).exit_code == 1
        await output(rollout, "touch /etc/x", user="root")


async def test_an_image_needs_no_files(fleet, registry, tmp_path):
    write_files(tmp_path / "bare", {"note": "alone\n"})
    async with fleet.rollout(image=await asyncio.to_thread(registry.push, "bare", tmp_path / "bare")) as rollout:
        assert await output(rollout, 'read word </note; echo "$word"') == "alone\n"


async def test_roots_work_in_debian(fleet, debian):
    async with fleet.rollout(image=debian) as rollout:
        await output(rollout, "useradd -m ada; tmux new -d -s work 'sleep 100'")
        package = "Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
        await rollout.write("/tool/DEBIAN/control", package)
        install = "install -D -m 4755 /bin/id /tool/usr/bin/tool; dpkg-deb -b /tool; apt-get install -y /tool.deb"
        await output(rollout, f"({install}) 2>&1")
        assert await output(rollout, "tool -un; tool -run", user="ada") == "root\nada\n"
        assert await output(rollout, "su ada -c whoami; tmux ls -F '#S'") == "ada\nwork\n"
        assert await output(rollout, 'perl -e \'print rename "/usr/share", "/usr/shared"\'') == "1"


@pytest.mark.manual
async def test_packages_install_from_debians_archive(tmp_path, debian):
    with Rig(tmp_path, SHELL_SERVICE, image=debian) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await output(rollout, "(apt-get update && apt-get install -y sudo) 2>&1")
            await output(rollout, "useradd ada; echo 'ada ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada")
            assert await output(rollout, "sudo whoami", user="ada") == "root\n"


@pytest.mark.parametrize("count", [4, pytest.param(124, marks=pytest.mark.manual)])  # Docker allows 125 in all.
async def test_an_images_layers_are_seen_in_order(fleet, registry, tmp_path, count):
    layers = [write_files(tmp_path / str(n), {f"made/{n}": "", "last": str(n)}) for n in range(count)]
    write_files(layers[-1], {"made/.wh.0": ""})
    image = await asyncio.to_thread(registry.push, f"layers{count}", bases.busybox(), *layers)
    async with fleet.rollout(image=image) as rollout:
        assert await output(rollout, "ls /made | wc -l; cat /last; test ! -e /made/0") == f"{count - 1}\n{count - 1}"


async def test_a_fork_is_played_again_in_a_box_of_its_own(fleet):
    async with fleet.rollout(cpus=1) as rollout:
        await output(rollout, "echo one >/file")
        await rollout.call("bash", {"command": "echo two >>/file"})
        async with await rollout.fork() as twin:
            await output(rollout, "rm /file")
            assert await output(twin, "cat /file; nproc") == "one\ntwo\n1\n"


async def test_a_missing_image_fails_only_its_own_rollout(fleet, registry):
    with pytest.raises(RolloutLost, match="absent") as raised:
        await fleet.rollout(image=f"{registry.address}/absent")
    assert raised.value.reason == "image"
    async with fleet.rollout() as rollout:
        await output(rollout, "true")


async def test_a_class_stays_outside_the_box(grader, busybox, tmp_path):
    write_files(tmp_path, {"start.txt": "begun"})
    async with grader.connect(token=grader.token()) as fleet:
        files = {"/data/start.txt": tmp_path / "start.txt"}
        async with fleet.rollout({"read": 1}, image=busybox, setup_files=files) as rollout:
            assert rollout.observation == "begun"
            assert await output(rollout, "echo $SHOWN $PATH; ps | grep -c [p]ython || true") == (
                "yes /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n0\n"
            )
        async with fleet.rollout() as rollout:
            with pytest.raises(Unauthorized, match="admin"):
                await rollout.exec("true")
            with pytest.raises(WorkspaceError):
                await rollout.read("/etc/passwd")


async def test_only_the_reward_sees_its_files(grader, busybox, tmp_path):
    write_files(tmp_path, {"tests/answer": "hidden", "tests/more/deep": "er"})
    files = {"/app/tests": tmp_path / "tests", "/key": tmp_path / "tests/answer"}
    spy = "while :; do cat /key /app/tests/answer /proc/*/root/key >>/tmp/seen; sleep 0.01; done 2>/dev/null &"
    async with grader.connect() as fleet, fleet.rollout(image=busybox, cpus=1, reward_files=files) as rollout:
        assert await rollout.reward("nproc; grep Seccomp: /proc/self/status", "1\nSeccomp:\t2") == {"reward": 1}
        await output(rollout, "mkdir -p /app/tests; echo -n own >/app/tests/own; echo forged >/app/tests/answer")
        await output(rollout, f"httpd -p 80 -h /app/tests; {spy}")
        grading = "sleep 0.3; cd /app/tests; cat answer more/deep /key; wget -qO- http://127.0.0.1/own; sleep 1005 &"
        for _ in range(2):
            assert await rollout.reward(grading, "hiddenerhiddenown") == {"reward": 1}
        seen = await output(rollout, "cat /tmp/seen; find /app /key 2>/dev/null; ps")
        assert "forged" in seen and not any(word in seen for word in ("hidden", "/app/tests/more", "\n/key", "1005"))

        await output(rollout, "(until [ -e /tmp/grading ]; do sleep 0.01; done; rm /key; echo 1 >/key) &")
        with pytest.raises(RewardError, match="/key was removed"):
            await rollout.reward("touch /tmp/grading; until [ $(cat /key) = 1 ]; do :; done 2>&-; cat /key", "1")


async def test_a_rewards_link_replaces_what_the_model_put_there(grader, busybox, tmp_path):
    write_files(tmp_path, {"real": "right"})
    (tmp_path / "expected").symlink_to("real")
    async with grader.connect() as fleet, fleet.rollout(image=busybox, reward_files={"/app": tmp_path}) as rollout:
        await output(rollout, "mkdir /app; echo forged >/own")
        for planted in ("cp /own /app/expected", "ln -s /own /app/expected", "mkdir /app/expected"):
            await output(rollout, planted)
            assert await rollout.reward("cat /app/expected", "right") == {"reward": 1}
        assert has_watches(grader.nodes[0].pid)
    await eventually(lambda: not has_watches(grader.nodes[0].pid))


def has_watches(pid):
    return subprocess.run(["grep", "-qrs", "^inotify", f"/proc/{pid}/fdinfo"]).returncode == 0


@pytest.mark.parametrize("moved", ["/app", "/app/tests", "/app/tests/expected"])
async def test_a_reward_is_not_believed_if_its_files_were_moved_away_and_back(grader, busybox, tmp_path, moved):
    write_files(tmp_path, {"real": "right"})
    (tmp_path / "expected").symlink_to("real")
    wait = "wait_for() { until [ -e /tmp/$1 ]; do sleep 0.01; done; }"
    swap = f"mv {moved} /away; mkdir -p /app/tests; echo forged >/app/tests/expected; touch /tmp/swapped"
    restore = f"rm -r {moved}; mv /away {moved}; touch /tmp/restored"
    grading = f"{wait}; touch /tmp/begun; wait_for swapped; cat /app/tests/expected; touch /tmp/read; wait_for restored"
    files = {"/app/tests": tmp_path}
    async with grader.connect() as fleet, fleet.rollout(image=busybox, reward_files=files) as rollout:
        await output(rollout, f"mkdir -p /app/tests; {wait}; (wait_for begun; {swap}; wait_for read; {restore}) &")
        with pytest.raises(RewardError, match=f"{moved} was removed or replaced"):
            await rollout.reward(grading, "forged")
        assert await rollout.reward("touch /app/new /app/tests/new; cat /app/tests/expected", "right") == {"reward": 1}


async def test_nothing_outlives_a_lease_or_a_killed_agent(tmp_path, busybox):
    async def open_one(fleet, name):
        opened = await ask(fleet, messages.Open(), name)  # Past the client, so nothing renews its lease.
        await ask(fleet, messages.Exec("setsid sleep 1008 &"), opened.id)
        [job] = await eventually(lambda: running(psutil.Process(rig.nodes[0].pid), "sleep 1008"))
        return [job, job.parent()]

    with Rig(tmp_path, SHELL_SERVICE, image=busybox, lease_timeout=3) as rig:
        async with rig.connect() as fleet:
            left = await open_one(fleet, "abandoned")
            await eventually(lambda: not any(each.is_running() for each in left))
            await eventually(lambda: not list((tmp_path / "n0/envfleet-work/boxes").iterdir()))

            left = await open_one(fleet, "orphaned")
            tops = [parent / name for parent in position().parents().values() for name in os.listdir(parent)]
            tops = [top for top in tops if top.name.startswith(f"envfleet-{rig.nodes[0].pid}-")]
            rig.nodes[0].kill()
            until(lambda: not any(map(is_alive, left)) and not any(top.exists() for top in tops))
            assert tops and str(tmp_path) not in Path("/proc/self/mountinfo").read_text()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
