"""Harbor tasks, played on a real node."""

import asyncio
import signal

import pytest

from envfleet import LimitExceeded, RewardError, RolloutLost, SpecError
from envfleet.cli import fetches
from envfleet.client import internal
from envfleet.play.batch import Batch
from envfleet.play.players import Script
from envfleet.play.result_file import Job
from envfleet.play.tasks import Task
from harbor_folders import write_task
from images import bases
from rig import Rig
from support import eventually, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]

# Each is a line of a test script, and a part of the error that it must give.
BAD_REWARDS = {
    "true": "wrote neither reward.txt nor reward.json",
    ": > reward.txt": "reward.txt is empty",
    "echo nan > reward.txt": "not a finite number",
    "echo 1 > reward.txt; echo '[1]' > reward.json": "not a JSON object",
    "ln -s /etc/hostname reward.txt": "not a plain file",
    "mkfifo reward.json": "not a plain file",
}
# Looks for the tests and their reward file, by their paths and by way of every process in the box.
MEDDLES = """
while :; do
    for root in "" /proc/[0-9]*/root; do
        cat $root/tests/test.sh >> /seen
        echo '{"reward": 7}' > $root/logs/verifier/reward.json
    done
    echo >> /rounds
    usleep 2000
done
"""
SEPARATE = """
artifacts = ["/work/answer", {source = "/work/out", exclude = ["*.tmp"]}, "/never/made"]
[verifier]
environment_mode = "separate"
[[verifier.collect]]
command = "echo saved > /logs/artifacts/state"
"""
NEVER_MADE = "[The model's box had no /never/made.]"
USERS = """
[agent]
user = "nobody"
[verifier.env]
JUDGE_KEY = "${HARBOR_TEST_KEY}"
[solution.env]
HINT = "${COLOUR}"
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory, busybox, registry):
    top = tmp_path_factory.mktemp("harbor")

    def task(name, settings="", **more):
        write_task(top / "tasks" / name, settings, **{"image": busybox, **more})

    task("plain", environment='workdir = "/srv/app"', **{"instruction.md": "<!-- a canary -->\n\nMake /done.\n"})
    task("scripted", test="#!/bin/sh\necho the log; cd /logs/verifier; . /line\n")
    task("slow-tests", "[verifier]\ntimeout_sec = 0.3", test="echo 1 > /logs/verifier/reward.txt; echo hi; sleep 600")
    task("short", "[agent]\ntimeout_sec = 0.5", passes_if="! ps | grep -q 'slee[p] 100'")
    two_rounds = ": > /rounds; until test $(wc -l < /rounds) -gt 1; do usleep 2000; done"
    task("server", passes_if=f"{two_rounds}; test $(wget -qO- 127.0.0.1:8000/page) = right")
    task("gpu", environment="gpus = 1")
    task("sick", environment='healthcheck = {command = "echo no; false", retries = 2, interval_sec = 0}')
    task(
        "nested/copied",
        environment='workdir = "/app"\nallow_internet = false\nmemory = "64M"\n'
        'healthcheck = {command = "echo >> /tries; test $(wc -l < /tries) = 2", interval_sec = 0}',
        test='#!/bin/sh\nls -A /tests; cat data/seed; echo \'{"a": 1, "b": 0.5}\' > /logs/verifier/reward.json',
        **{"environment/data/seed": "seven\n", "tests/.harborignore": "*.bak\n", "tests/old.bak": ""},
    )
    task(
        "users",
        USERS,
        environment='env = {SHADE = "${COLOUR}", SIZE = "${UNSET:-large}", OUTSIDE = "${HOME:-none}"}',
        solve="#!/bin/sh\necho $(id -un) $HINT $DEBIAN_FRONTEND; exit 3\n",
        test="#!/bin/sh\necho $(id -un) $JUDGE_KEY ${#JUDGE_KEY}; echo 1 > /logs/verifier/reward.txt\n",
    )
    cut_in_the_key = '#!/bin/sh\nprintf "$KEY%03976d$KEY" 0; echo 1 > /logs/verifier/reward.txt'
    task("long-log", '[verifier.environment.env]\nKEY = "${HARBOR_TEST_KEY}"', test=cut_in_the_key)
    task("separate", SEPARATE, test="#!/bin/sh\nfind /work /logs/artifacts | sort; echo 1 > /logs/verifier/reward.txt")
    seeded = write_files(top / "seeded", {"work/out/old": "", "work/answer/inner": "", "key/expected": "right"})
    (seeded / "work/out/data").symlink_to("/key")
    lists = "#!/bin/sh\nfind /work | sort; cat /key/expected; echo $COLOUR; echo 1 > /logs/verifier/reward.txt"
    task("seeded", SEPARATE, image=registry.push("seeded", bases.busybox(), seeded), test=lists)
    task("timed", "[agent]\ntimeout_sec = 4")
    slow_start = '(for i in $(seq 100000); do :; done; touch /listening; exec sleep 600) & exec "$@"'
    entrypoint = {"Entrypoint": ["sh", "-c", slow_start, "-"]}
    task("entrypoint", image=registry.push("entrypoint", bases.busybox(), config=entrypoint))
    for name in ("built", "built-alike"):
        dockerfile = f"FROM {busybox}\n# {name}\nRUN echo made > /made\n"
        task(name, image=None, passes_if="test -f /made", **{"environment/Dockerfile": dockerfile})
    unseen = write_files(top / "unseen", {"file": str(top)})
    task("ahead", image=registry.push("ahead", bases.busybox(), unseen))
    task("slow-build", image=None, **{"environment/Dockerfile": f"FROM {busybox}\nRUN sleep 600\n"})
    checks = write_task(top / "checks", passes_if="test -f /logs/artifacts/proof")
    own = registry.push("verifier", bases.busybox(), checks)
    task("own-verifier", f'[verifier.environment]\ndocker_image = "{own}"', test=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARBOR_TEST_KEY", "a-long-secret")
        spec = {"servers_per_node": 8, "secrets": ["HARBOR_TEST_KEY"], "envs": {"COLOUR": "red"}}
        with Rig(top / "rig", top / "tasks", **spec) as rig:
            yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect(token=rig.token()) as fleet:
        yield fleet


async def bash(rollout, command):
    return (await rollout.call("bash", {"command": command})).text.strip()


async def test_the_solution_scores_and_doing_nothing_does_not(fleet):
    async with fleet.rollout("plain") as rollout:
        assert rollout.observation == "Make /done.\n"
        assert await rollout.reward() == {"reward": 0}
        assert "tests" not in await bash(rollout, "ls /") and "solution" not in await bash(rollout, "ls /")
        assert (await internal.solve(rollout)).exit_code == 0
        assert await rollout.reward() == {"reward": 1}
    async with fleet.rollout({"name": "plain", "instruction": False}) as rollout:
        assert rollout.observation is None


async def test_a_reward_file_that_is_missing_or_bad_is_an_error_with_the_log(fleet):
    async with fleet.rollout("scripted") as rollout:
        await bash(rollout, "echo 1 > /logs/verifier/reward.txt")
        for line, expected in BAD_REWARDS.items():
            await rollout.write("/line", line)
            with pytest.raises(RewardError, match=f"{expected}.* log ends:\nthe log"):
                await rollout.reward()
    async with fleet.rollout("slow-tests") as rollout:
        with pytest.raises(RewardError, match="ran past their limit of 0.3s"):
            await rollout.reward()


async def test_a_server_stays_up_for_the_tests_and_cannot_reach_them(fleet):
    async with fleet.rollout("server") as rollout:
        await rollout.write("/meddle", MEDDLES)
        await bash(rollout, "mkdir /www; echo wrong > /www/page; httpd -p 8000 -h /www; sh /meddle 2>/dev/null &")
        assert await rollout.reward() == {"reward": 0}
        await rollout.write("/www/page", "right")
        assert await rollout.reward() == {"reward": 1}
        assert await rollout.read("/seen") == b""


@pytest.mark.parametrize(
    "line",
    [
        "rm -r /logs /srv; touch /logs /srv",
        "rm -r /logs /srv/app; ln -s logs /logs; ln -s /proc/none /srv/app",
        "rm -r /logs; mkdir /mine; ln -s /mine /logs",
        "rmdir /logs/verifier; ln -s /tmp /logs/verifier; echo '{\"reward\": 1}' > /tmp/reward.json",
        "mkdir /logs/verifier/reward.txt /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh",
    ],
)
async def test_what_the_model_leaves_in_place_of_the_tests_folders_still_scores_0(fleet, line):
    async with fleet.rollout("plain") as rollout:
        await bash(rollout, line)
        assert await rollout.reward() == {"reward": 0}


async def test_a_process_that_replaces_the_rewards_folder_meanwhile_gets_no_score(fleet):
    swap = "mv /logs /old; mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; touch /swapped"
    async with fleet.rollout("scripted") as rollout:
        await rollout.write("/line", "touch /began; until test -e /swapped; do usleep 5000; done")
        await bash(rollout, f"(until test -e /began; do usleep 5000; done; {swap}) &")
        with pytest.raises(RewardError, match="removed or replaced"):
            await rollout.reward()


async def test_a_model_that_runs_out_of_time_is_stopped_and_scored(fleet):
    async with fleet.rollout("short") as rollout:
        result = await rollout.call("bash", {"command": "sleep 100"})
        assert result.done and result.text == "The task's time limit of 0.5s is up."
        assert await rollout.reward() == {"reward": 1}


async def test_a_prebuilt_task_gets_its_files_its_healthcheck_and_no_network(fleet):
    async with fleet.rollout("copied") as rollout:
        assert await bash(rollout, "pwd; wc -l < /tries; ip route | grep -c default") == "/app\n2\n0\n[exit code 1]"
        assert await rollout.reward() == {"a": 1, "b": 0.5}
        assert rollout.logs == ["test.sh", "seven"]


async def test_the_model_begins_once_what_the_entrypoint_started_is_idle(fleet):
    async with fleet.rollout("entrypoint") as rollout:
        assert await rollout.read("/listening") == b""


async def test_a_task_is_built_even_if_another_has_cached_all_its_steps(fleet):
    for name in ("built", "built-alike"):
        async with fleet.rollout(name) as rollout:
            assert await rollout.reward() == {"reward": 1}


async def test_a_run_fetches_the_next_tasks_image_while_it_plays_one(fleet, registry):
    class Waits(Script):
        async def play(self, *_):
            await eventually(lambda: registry.pulls("ahead") == 1)

    rows = []
    jobs = [Job(Task(id=name, task=name, folder_digest="any")) for name in ("plain", "ahead")]
    await Batch(fleet, Waits(), rows.append).play(jobs, concurrency=1)
    assert [row["rewards"] for row in rows] == [{"reward": 0}] * 2 and registry.pulls("ahead") == 1


async def test_each_part_has_its_own_user_and_variables(fleet):
    async with fleet.rollout("users") as rollout:
        line = "echo $(id -un) $SHADE $SIZE $OUTSIDE ${JUDGE_KEY-unset} ${HARBOR_TEST_KEY-unset} ${HINT-unset}"
        assert await bash(rollout, line) == "nobody red large none unset unset unset"
        solved = await internal.solve(rollout)
        assert (solved.stdout, solved.exit_code) == ("nobody red noninteractive", 3)
        await rollout.reward()
        assert rollout.logs == ["root ${HARBOR_TEST_KEY} 13"]
    async with fleet.rollout("long-log") as rollout:
        await rollout.reward()
        assert "".join(rollout.logs) == "0" * 3976 + "${HARBOR_TEST_KEY}"


async def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(fleet):
    async with fleet.rollout("separate") as rollout:
        await bash(rollout, "mkdir -p /work/out; cd /work; touch answer other out/a out/b.tmp; sleep 100 &")
        await bash(rollout, "ln -s a out/near; ln -s /tests/test.sh out/far; ln -s ../../tests out/up; mkfifo out/pipe")
        assert await rollout.reward() == {"reward": 1}
        folders = ["/logs/artifacts", "/logs/artifacts/state", "/work", "/work/answer", "/work/out"]
        assert rollout.logs == [NEVER_MADE, *folders, "/work/out/a", "/work/out/near"]
        assert (await rollout.call("bash", {"command": "ls"})).done
        assert await rollout.reward() == {"reward": 1}


async def test_artifacts_replace_what_the_verifiers_image_has(fleet):
    async with fleet.rollout("seeded") as rollout:
        await bash(rollout, "cd /work; rm -r answer out/*; mkdir out/data; touch answer; echo no > out/data/expected")
        await rollout.reward()
        files = ["/work", "/work/answer", "/work/out", "/work/out/data", "/work/out/data/expected"]
        assert rollout.logs == [NEVER_MADE, *files, "rightred"]
    async with fleet.rollout("seeded") as rollout:
        await bash(rollout, "truncate -s 5G /logs/artifacts/large")
        with pytest.raises(LimitExceeded, match="artifacts are over 4 GB"):
            await rollout.reward()


async def test_time_for_which_the_node_stood_still_is_not_the_models(rig, fleet):
    async with fleet.rollout("timed") as rollout:
        call = asyncio.ensure_future(bash(rollout, "touch /began; until test -e /go; do usleep 5000; done; echo ended"))
        await rollout.exec("until test -e /began; do usleep 5000; done")
        rig.nodes[0].send_signal(signal.SIGSTOP)
        await asyncio.sleep(4)
        rig.nodes[0].send_signal(signal.SIGCONT)
        await rollout.write("/go", "")
        assert await call == "ended" and await bash(rollout, "echo more") == "more"


async def test_a_verifier_with_an_image_of_its_own_runs_the_tests_in_that(fleet):
    async def score(command):
        async with fleet.rollout("own-verifier") as rollout:
            await bash(rollout, command)
            return await rollout.reward()

    assert await asyncio.gather(score("touch /logs/artifacts/proof"), score("true")) == [{"reward": 1}, {"reward": 0}]


async def test_a_task_that_cannot_be_played_says_why(fleet):
    with pytest.raises(SpecError, match="Task gpu cannot be played. It needs a GPU"):
        await fleet.rollout("gpu")
    with pytest.raises(SpecError, match="There is no task 'plian'. Did you mean plain?"):
        await fleet.rollout("plian")
    with pytest.raises(RolloutLost, match="healthcheck never passed. It last exited with 1. no"):
        await fleet.rollout("sick")


async def test_a_slow_build_is_shown(fleet, monkeypatch, capsys):
    """This comes last, since the build goes on until the node stops."""
    monkeypatch.setattr(fetches, "LOOK_EVERY", 0.05)
    await internal.prepare(fleet, "slow-build")
    with fetches.fetches_shown(fleet):
        await eventually(lambda: "RUN sleep 600" in capsys.readouterr().err)
