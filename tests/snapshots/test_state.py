"""What a snapshot holds of a class, a lasting shell and processes, and what it refuses to do without."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from rig import Rig
from snapshots.state_helpers import (
    SHELL_FUNCTIONS,
    SHELL_STATE,
    SHOW_SHELL,
    STATEFUL,
    bash,
    kill_where,
    lose,
    run,
    why_unsaved,
)
from support import eventually, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are listed from /proc")

CHANGE = """
self.items, self.in_slot, self.marker, self.colour = [Item("a", ["x"])], 5, MISSING, Colour.RED
self.callback, self.handler, self.current, self.large = self.wait, HANDLERS["double"], TASKS[1], LARGE
self.room, self.root = ROOMS[0], self.workspace
globals()["COUNT"] += 1; globals()["ADDED"] = self.items; del globals()["DOOMED"]
Stateful.visits.append(self); STORE.rows.append(1); step(); remember("a"); DICE.random(); choice("ab")
add_to_log(1); PER_THREAD.word = "kept"
import late, sys; late.NOTES.append("noted"); sys.path.append("/more")
os.mkdir("sub"); os.chdir("sub"); os.umask(0o077); os.environ["ADDED"] = "1"; del os.environ["VIRTUAL_ENV"]
None
"""
SHOW = """
import late, sys; os.umask(mask := os.umask(0))
(self.items, self.in_slot, self.task, self.rollout_id, SECRET, ROOMS, TASKS, COUNT, "DOOMED" in globals(), STORE.rows, \
late.NOTES, sys.path[-1], Path.cwd().name, mask, os.environ["ADDED"], "VIRTUAL_ENV" in os.environ, \
hash(DICE.getstate()[1]), hash(random.getstate()[1]), step.__closure__[0].cell_contents, remember.__defaults__[0])
"""
SAME_OBJECTS = """
all([self.marker is MISSING, self.colour is Colour.RED, self.callback.__self__ is self, self.handler(2) == 4, \
self.current is TASKS[1], self.large is LARGE, self.room is FIRST_ROOM is ROOMS[0], self.root == self.workspace, \
ADDED is self.items, Stateful.visits == [self], remember.__defaults__[1] is MISSING, \
add_to_log.__self__ is LOG, LOG == [1], PER_THREAD.word == "kept", \
choice.__self__ is random.seed.__self__, Item("b").tags == []])
"""
# Each is code for the tool `run`, and a part of the message with which its rollout is lost.
UNSAVEABLE = {
    "self.fine, self.lock = 1, threading.Lock()": "its attribute `lock` cannot be pickled",
    "self.blob = bytes(33 * 2**20)": "its attribute `blob` is over the limit of 32 MiB",
    "globals()['COUNT'] = open(os.devnull)": "`environment.COUNT` cannot be pickled",
    "DATABASE.executescript('create table t (a); insert into t values (1)')": "`environment.DATABASE` has changed",
    "threading.Thread(target=self.wait, daemon=True).start()": "a thread that runs `Stateful.wait`",
    "threading.Timer(600, step).start()": "a thread that runs `make_counter.<locals>.step`",
    "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')": "its working folder has been removed",
    "self.bash('mkdir gone; cd gone; rmdir ../gone')": "its shell is in a folder that has been removed",
    "self.bash('exec 3>log')": "its shell holds a descriptor open",
    "self.bash('(while :; do :; done) & kill -STOP $!')": "a process that still runs: `bash`",
    "os.posix_spawnp('sleep', ['sleep', '600'], {})": "a process that still runs: `sleep`",
}
SERVICE = "setsid sh -c 'echo $$ > service.pid; exec sleep 600' >/dev/null 2>&1 &"
SERVICE_RUNS = "until kill -0 $(cat service.pid) 2>/dev/null; do sleep 0.01; done; echo runs"
WITH_SETSTATE = f"""
import asyncio, ctypes, sqlite3
import envfleet

class Env(envfleet.ShellTools, envfleet.Environment):
    shell_lasting = True

    def __init__(self):
        self.story = ["init"]

    async def setup(self, task):
        self.story.append("setup")
        self.connect()

    def connect(self):
        self.database = sqlite3.connect(self.workspace / "db", isolation_level=None)
        self.task = asyncio.create_task(self.tick())
        self.bash("by_class=$by_class+; rm -f service.pid; " + {SERVICE!r})

    async def tick(self):
        await asyncio.Event().wait()

    def __getstate__(self):
        envfleet.log_env(self.rollout_id, "saved")
        self.bash("cd /; false")
        return {{name: value for name, value in vars(self).items() if name not in ("database", "task")}}

    def __setstate__(self, state):
        self.__dict__ = state
        self.story.append("setstate")
        self.connect()

    @envfleet.tool
    def run(self, code: str):
        return repr(eval(code))

    @envfleet.tool
    def take_name(self, name: str):
        ctypes.CDLL(None).prctl(15, name.encode())
"""
MAPPING = """
import ctypes, mmap, os
import envfleet

def mapped(path):
    path.write_bytes(b"-")
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 1)

class Env(envfleet.ShellTools, envfleet.Environment):
    def setup(self, task):
        (orders, self.orders), (self.answers, answers) = os.pipe(), os.pipe()
        if not os.fork():
            memory = mapped(self.workspace / "of job")
            while True:
                memory[:] = os.read(orders, 1)
                os.write(answers, memory[:])
        self.memory = mapped(self.workspace / "of class")

    def __getstate__(self):
        return {}

    @envfleet.tool
    def put(self, letter: str):
        self.memory[:] = letter.encode()
        os.write(self.orders, letter.encode())
        return os.read(self.answers, 1).decode()

    @envfleet.tool
    def take_name(self, name: str):
        ctypes.CDLL(None).prctl(15, name.encode())
"""
BUNDLED = """
import ctypes, dataclasses, sys
import envfleet

SEEN = []

@dataclasses.dataclass
class Rules:
    step: int

class Env(envfleet.Environment):
    total = 0

    def __init__(self, rules, judge):
        self.rules, self.judge = rules, judge

    @envfleet.tool
    def add(self):
        SEEN.append(len(SEEN))
        type(self).total += self.rules.step
        return repr((SEEN, self.total, self.judge(self.total)))

    @envfleet.tool
    def take_name(self, name: str):
        ctypes.CDLL(None).prctl(15, name.encode())

envfleet.bundle(Env, sys.argv[1], args={"rules": Rules(5), "judge": lambda total: total > 7})
"""


def snapshot_rig(folder, env, **spec):
    return Rig(folder, env, **{"recovery": "snapshot", "servers_per_node": 4, **spec})


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with snapshot_rig(tmp_path_factory.mktemp("rig"), STATEFUL) as running:
        yield running


async def test_attributes_globals_and_process_settings_come_back_as_the_same_objects(rig):
    async with rig.connect() as fleet, fleet.rollout({"a": 1}) as rollout:
        await run(rollout, CHANGE)
        for change in ("self.current['tries'] += 1; self.room['key'] += '!'; late.NOTES.append(2)", "", ""):
            before = await run(rollout, SHOW)
            await lose(rig, rollout)
            assert await run(rollout, SHOW) == before and await run(rollout, SAME_OBJECTS) == "True"
            await run(rollout, f"import late; {change}\nNone")
        assert rollout.recoveries == 3 and "{'tries': 1}" in before and "['noted', 2]" in before


async def test_state_that_cannot_be_saved_is_named(rig):
    async def message_after(code):
        async with fleet.rollout() as rollout:
            await run(rollout, f"{code}\nNone")
            await lose(rig, rollout)
            return await why_unsaved(rollout)

    async with rig.connect() as fleet:
        messages = await asyncio.gather(*map(message_after, UNSAVEABLE))
    for message, words in zip(messages, UNSAVEABLE.values(), strict=True):
        assert words in message


async def test_tasks_jobs_of_exec_and_services_are_named_too(rig):
    async with rig.connect() as fleet:
        async with fleet.rollout() as rollout:
            await run(rollout, "__import__('asyncio').ensure_future(self.wait_in_loop())", "run_in_loop")
            await lose(rig, rollout)
            assert "an asyncio task that runs `Stateful.wait_in_loop`" in await why_unsaved(rollout)
        async with fleet.rollout() as rollout:
            await rollout.exec("sleep 600 & until grep -q sleep /proc/$!/comm; do :; done")
            await lose(rig, rollout)
            assert "a process that still runs: `sleep`" in await why_unsaved(rollout)
        async with fleet.rollout({"setup": "os.posix_spawnp('sleep', ['sleep', '600'], {}) > 0"}) as rollout:
            await lose(rig, rollout)
            assert "its setup left `sleep` running" in await why_unsaved(rollout)


async def test_a_rollout_is_saved_again_once_what_stood_in_the_way_has_gone(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await run(rollout, "self.lock, self.count = threading.Lock(), 1\nNone")
        await bash(rollout, "exec 3>log; sleep 600 &")
        await run(rollout, "del self.lock\nNone")
        await bash(rollout, "exec 3>&-; kill $!; wait; word=kept")
        await rollout.exec("true")
        await rollout.reward()
        await lose(rig, rollout)
        assert await run(rollout, "self.count") == "1"
        assert await bash(rollout, "echo $word ${ENVFLEET_STARTUP-unguarded}") == "kept unguarded\n"


async def test_a_process_pool_that_has_ended_leaves_nothing_in_the_way(rig):
    code = "import multiprocessing\nwith multiprocessing.get_context('spawn').Pool(1) as pool: pool.map(abs, [1])\n1"
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await run(rollout, code)
        await lose(rig, rollout)
        assert await run(rollout, code) == "1"


async def test_a_lasting_shell_comes_back_as_one_that_was_never_lost(rig):
    async with rig.connect() as fleet, fleet.rollout() as lost, fleet.rollout() as kept:
        for rollout in (lost, kept):
            await run(rollout, "os.environ.update(BEFORE='1')")
            assert await bash(rollout, SHELL_STATE) == "[no output]"
            await run(rollout, "os.environ.update(BEFORE='2', AFTER='2')")
        for _ in range(2):
            await asyncio.gather(*(bash(rollout, SHELL_FUNCTIONS) for rollout in (lost, kept)))
            await lose(rig, lost)
            shown = await bash(lost, SHOW_SHELL + "echo $BEFORE $AFTER.")
            assert shown == await bash(kept, SHOW_SHELL + "echo $BEFORE $AFTER.")
        assert shown.startswith("7 2:two three d c d c a b none /extra 2\n") and shown.endswith("1 .\n")
        assert "hi a\n" in shown and lost.recoveries == 2


async def test_the_next_result_still_has_a_jobs_last_words_and_tells_of_a_restart(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await bash(rollout, "mkfifo go; (read <go; echo late; kill -9 $$) & echo $! $$ > pids")
        ended = "for pid in $(cat pids); do while grep -qs '^State:.[^Z]' /proc/$pid/status; do :; done; done"
        await run(rollout, f"os.system({'echo > go; ' + ended!r})")
        await lose(rig, rollout)
        assert (await bash(rollout, "echo next")).endswith("without earlier variables]\nlate\nnext\n")


async def test_a_twin_is_saved_with_its_own_id(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await run(rollout, "self.count = 1; STORE.rows.append(1)\nNone")
        async with await rollout.fork() as twin:
            before = await run(twin, "self.count += 1\nself.count, STORE.rows, SECRET, self.rollout_id")
            await lose(rig, twin)
            assert await run(twin, "self.count, STORE.rows, SECRET, self.rollout_id") == before
            assert twin.id in before and twin.recoveries == 1


async def test_setstate_starts_services_again_in_a_shell_of_its_own(tmp_path):
    with snapshot_rig(tmp_path, write_files(tmp_path / "env", {"environment.py": WITH_SETSTATE})) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await run(rollout, "self.database.execute('create table t as select 3').close()")
            await bash(rollout, f"{SERVICE_RUNS}; (exit 3)")
            await lose(rig, rollout)
            assert await bash(rollout, f"echo $? $by_class; {SERVICE_RUNS}") == "3 +\nruns\n"
            await lose(rig, rollout)
            shown = "self.story, self.database.execute('select * from t').fetchall(), self.rollout_id"
            assert await run(rollout, shown) == repr((["init", "setup", "setstate", "setstate"], [(3,)], rollout.id))
            assert "saved" in rollout.logs
            await bash(rollout, "sleep 600 &")
            await lose(rig, rollout)
            assert "a process that still runs" in await why_unsaved(rollout)


async def test_a_setstate_that_starts_no_service_again_loses_the_rollout(tmp_path):
    services = {
        "os.posix_spawnp('sleep', ['sleep', '600'], {})": "its setup left `sleep` running, and neither",
        "threading.Thread(target=self.wait, daemon=True).start()": "`Stateful.wait`, and `__setstate__` started none",
    }
    source = (STATEFUL / "environment.py").read_text() + "\n    def __setstate__(self, state): pass\n"
    with snapshot_rig(tmp_path, write_files(tmp_path / "env", {"environment.py": source})) as rig:
        for code, words in services.items():
            async with rig.connect() as fleet, fleet.rollout({"setup": code}) as rollout:
                await lose(rig, rollout)
                assert words in await why_unsaved(rollout)


async def test_writes_through_a_lasting_map_are_saved(tmp_path):
    env = write_files(tmp_path / "env", {"environment.py": MAPPING})
    with snapshot_rig(tmp_path, env, servers_per_node=1, snapshot={"files_only": True}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            for letter in "abc":
                assert (await rollout.call("put", {"letter": letter})).text == letter
                await rollout.exec("sleep 0.1")  # A file that has only just changed is read again anyway.
            await lose(rig, rollout)
            assert [await rollout.read(name) for name in ("of class", "of job")] == [b"c", b"c"]


async def test_without_a_sandbox_a_node_is_lost_and_restart_runs_on_another(tmp_path):
    restart = f"test ! -e broken || {{ echo no way; exit 4; }}; rm -f service.pid; {SERVICE}"
    with snapshot_rig(tmp_path, STATEFUL, nodes=2, sandbox="none", snapshot={"restart": restart}) as rig:
        async with rig.connect() as fleet:
            async with fleet.rollout({"setup": f"self.bash({SERVICE!r})"}) as rollout:
                await bash(rollout, f"{SERVICE_RUNS}; mkdir sub; cd sub; top=$OLDPWD")
                await run(rollout, "self.root = self.workspace; os.chdir('sub')\nNone")
                rig.nodes[int(rollout.node[1:])].kill()
                assert await bash(rollout, f'cd "$top"; {SERVICE_RUNS}; ls') == "runs\nservice.pid\nsub\n"
                assert await run(rollout, "Path.cwd() == self.root / 'sub'") == "True" and rollout.recoveries == 1
                await run(rollout, "self.file = self.workspace / 'file'\nNone")
                await lose(rig, rollout)
                assert "its attribute `file` holds its workspace's path" in await why_unsaved(rollout)
            async with fleet.rollout() as rollout:
                await rollout.write("broken", "")
                await lose(rig, rollout)
                assert "`snapshot.restart` exited with 4, and printed 'no way'" in await why_unsaved(rollout)


async def test_a_bundles_classes_and_globals_are_saved_though_no_module_holds_them(tmp_path):
    subprocess.run(
        [sys.executable, write_files(tmp_path, {"make.py": BUNDLED}) / "make.py", tmp_path / "env"], check=True
    )
    with snapshot_rig(tmp_path, tmp_path / "env", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await rollout.call("add")).text == "([0], 5, False)"
            await lose(rig, rollout)
            assert (await rollout.call("add")).text == "([0, 1], 10, True)" and rollout.recoveries == 1


@pytest.mark.parametrize("files_only", [False, True])
async def test_an_mcp_server_goes_on_only_if_its_files_are_all_of_its_state(tmp_path, files_only):
    folder = Path(__file__).parents[1] / "guarantees" / "handmade"
    with snapshot_rig(tmp_path, folder, servers_per_node=1, snapshot={"files_only": files_only}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await rollout.write("note", "kept")
            await rollout.exec("sleep 600 &")
            await kill_where(rig, lambda process: "fork_server" in " ".join(process.cmdline()))
            if files_only:
                assert await rollout.reward("", "") == {"passed": 1} and await rollout.read("note") == b"kept"
                await eventually(lambda: rollout.recoveries == 1)
            else:
                assert "an MCP server's memory" in await why_unsaved(rollout)
