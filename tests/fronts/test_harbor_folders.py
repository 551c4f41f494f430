"""Reading Harbor's task folders, and what their tests write."""

import shutil
import sys
from argparse import Namespace

import pytest

from envfleet import RewardError, SpecError
from envfleet.cli import check
from envfleet.harbor_tasks import files, is_task_set, variables_to_pass
from envfleet.harbor_tasks.task_set import Choice, TaskFolders
from envfleet.runtimes.harbor import HarborTasks
from envfleet.runtimes.harbor.artifacts import is_excluded
from envfleet.runtimes.harbor.plans import planned
from envfleet.runtimes.harbor.rewards import scores_in
from envfleet.runtimes.image.planner import Planner
from envfleet.spec import Spec
from envfleet.wire.messages import BoxRequest, Needs
from harbor_folders import write_task
from support import write_files

DOCKERFILE = {"environment/Dockerfile": "FROM base\n"}


def read(folder, **available):
    return TaskFolders(folder, available).read("")


def test_tasks_are_found_at_any_depth_and_named_by_their_paths(tmp_path):
    for name in ("a", "set/b", "set/deeper/a", "set/c", "a/environment/inner", ".hidden/d"):
        write_task(tmp_path / name)
    (tmp_path / "set" / "loop").symlink_to(tmp_path)
    folders = TaskFolders(tmp_path, {})
    assert list(folders.folders) == ["a", "set/b", "set/c", "set/deeper/a"]
    assert [folders.read(name).name for name in ("a", "b", "set/deeper/a")] == ["a", "set/b", "set/deeper/a"]
    with pytest.raises(SpecError, match="names no task, and there are 4"):
        folders.read("")
    assert read(tmp_path / "a").name == "a" and read(tmp_path / "set" / "deeper").name == "a"


@pytest.mark.parametrize("file", ["environment.py", "MCP_CONFIG.yaml", "openenv.yaml", "envfleet-bundle.json"])
def test_a_folder_of_a_released_kind_stays_that(tmp_path, file):
    write_task(tmp_path / "data")
    assert is_task_set(tmp_path) and not is_task_set(tmp_path / "data" / "tests")
    (tmp_path / file).touch()
    assert not is_task_set(tmp_path)


def test_a_rollout_names_its_task_by_text_or_by_an_object():
    assert Choice.of("a") == Choice.of({"name": "a", "instruction": None}) == Choice("a", True)
    assert Choice.of(None) == Choice.of({}) == Choice("")
    for wrong in (7, ["a"], {"task": "a"}, {"name": 7}, {"name": "a", "instruction": "no"}):
        with pytest.raises(SpecError, match="does not name a Harbor task"):
            Choice.of(wrong)


def test_old_spellings_and_windows_files_mean_the_same(tmp_path):
    new = write_task(tmp_path / "new", environment='memory_mb = 2048\nstorage_mb = 512\nnetwork_mode = "no-network"')
    old = write_task(
        tmp_path / "old", 'version = "1.0"', environment='memory = "2G"\nstorage = "512M"\nallow_internet = false'
    )
    for name in ("task.toml", "instruction.md", "tests/test.sh"):
        (old / name).write_bytes(b"\xef\xbb\xbf" + (old / name).read_bytes().replace(b"\n", b"\r\n"))
    plan = planned(read(old)).box
    assert plan == planned(read(new)).box and (plan.memory, plan.disk, plan.network) == (2**31, 2**29, False)
    assert read(old).instruction == "Make /done.\n"
    files.copy_with_script(old / "tests", read(old).tests, "test.sh", tmp_path / "copy")
    assert (tmp_path / "copy" / "test.sh").read_bytes() == (new / "tests" / "test.sh").read_bytes()


@pytest.mark.parametrize(
    ("saved", "copied"),
    [
        ("\ufeff#!/bin/sh\r\necho é\r\n".encode("utf-16-le"), "#!/bin/sh\necho é\n".encode()),
        ("\ufeff#!/bin/sh\necho é\n".encode("utf-16-be"), "#!/bin/sh\necho é\n".encode()),
        (b"#!/bin/sh\ncat <<END\n\xe9,b\r\nEND\n", b"#!/bin/sh\ncat <<END\n\xe9,b\r\nEND\n"),
    ],
    ids=["utf-16-le", "utf-16-be", "data"],
)
def test_a_script_is_changed_only_if_no_shell_could_run_it(tmp_path, saved, copied):
    task = write_task(tmp_path / "task")
    (task / "tests" / "test.sh").write_bytes(saved)
    files.copy_with_script(task / "tests", read(task).tests, "test.sh", tmp_path / "copy")
    assert (tmp_path / "copy" / "test.sh").read_bytes() == copied


def test_a_dockerfile_in_utf_16_is_refused_before_its_build(tmp_path):
    write_task(tmp_path, image=None, **DOCKERFILE)
    (tmp_path / "environment" / "Dockerfile").write_text("FROM base\n", encoding="utf-16")
    with pytest.raises(SpecError, match="The Dockerfile of .* is UTF-16 text"):
        planned(read(tmp_path))


def test_the_instruction_says_where_a_tasks_skills_are(tmp_path):
    instruction = read(write_task(tmp_path, environment='skills_dir = "/skills"')).instruction
    assert instruction == "Make /done.\n\nEach folder in /skills is a skill, which its SKILL.md describes.\n"


def test_an_image_wins_over_a_dockerfile_and_only_without_one_are_files_copied(tmp_path):
    built = read(write_task(tmp_path / "built", image=None, **DOCKERFILE)).agent
    both = read(write_task(tmp_path / "both", **DOCKERFILE)).agent
    pulled = read(write_task(tmp_path / "pulled", **{"environment/data": ""})).agent
    assert (built.image, built.copied) == (tmp_path / "built" / "environment", None)
    assert (both.image, both.copied) == ("docker.io/library/base:latest", None)
    assert pulled.copied == tmp_path / "pulled" / "environment"


def test_a_separate_verifier_has_its_own_image_or_else_the_models(tmp_path):
    separate = '[agent]\nuser = 7\nnetwork_mode = "no-network"\n[verifier]\nenvironment_mode = "separate"'
    same = planned(read(write_task(tmp_path / "same", separate, environment="cpus = 0.5")))
    assert same.box.verifier.image == same.box.image and same.task.tests
    assert [(plan.user, plan.network, plan.cpus) for plan in same.box.with_verifier()] == [
        ("7", False, 0.5),
        ("", True, 0.5),
    ]
    built = planned(read(write_task(tmp_path / "built", separate, **{"tests/Dockerfile": "FROM base\n"})))
    assert built.box.verifier.image.folder == tmp_path / "built" / "tests" and built.task.tests is None


async def test_a_separate_verifier_gets_what_the_rollout_is_given_and_counts_in_its_needs(tmp_path):
    write_task(tmp_path, "[verifier.environment]\nmemory_mb = 16384", environment="memory_mb = 512\ncpus = 2")
    planner = Planner(None, HarborTasks(tmp_path, Spec(name="a")), {"PROXY": "here"})
    asked = BoxRequest(image="docker.io/library/other:latest")
    verifier = (await planner.plan(None, asked)).verifier
    assert (verifier.image.key, verifier.variables) == (asked.image, {"PROXY": "here"})
    assert await planner.needs(None, asked) == Needs((asked.image,), 2, 16 * 2**30)


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ({"environment/docker-compose.yaml": ""}, "needs Docker Compose"),
        ({"settings": 'artifacts = [{source = "/db", service = "db"}]'}, "needs Docker Compose"),
        ({"settings": '[[steps]]\nname = "one"', "instruction.md": None}, "needs several steps"),
        ({"environment": "gpus = 1\nos = 'Windows'"}, "needs a GPU, and a system other than Linux"),
        ({"environment": 'network_mode = "allowlist"'}, "needs a network allowlist"),
        ({"settings": '[agent]\nnetwork_mode = "no-network"'}, "network that changes before a shared verifier"),
        ({"environment": 'mcp_servers = [{name = "a"}]'}, "needs MCP servers"),
        ({"environment": 'memory = "2G"\nmemory_mb = 1'}, "`memory` and `memory_mb` disagree"),
        ({"environment": 'memory = "2048"'}, "under 1M"),
        ({"environment": "cpus = nan"}, "task.toml: environment.cpus"),
        ({"settings": "[agent"}, "task.toml is not TOML"),
        ({"task.toml": None}, "has no task.toml"),
        ({"task.toml": None, "task.yaml": "", "run-tests.sh": ""}, "Terminal-Bench 1's format"),
        ({"instruction.md": "# canary\n"}, "instruction.md is empty"),
        ({"image": None}, "no environment/Dockerfile"),
        ({"image": "Not An Image"}, "not the reference of an image"),
        ({"test": None}, "has no tests/test.sh"),
        ({"tests/.harborignore": "*.sh"}, "leaves out tests/test.sh"),
        ({"environment": 'env = {A = "${MY_API_KEY}"}'}, "looks like a credential, and the spec's `secrets`"),
        ({"environment": 'env = {A = "${COLOUR}"}'}, "which the fleet was not given"),
    ],
)
def test_one_task_is_refused_by_name_and_the_rest_are_not(tmp_path, task, reason):
    write_task(tmp_path / "bad", **task)
    write_task(tmp_path / "good")
    folders = TaskFolders(tmp_path, {})
    with pytest.raises(SpecError, match=f"^Task bad cannot be played. .*{reason}"):
        folders.read("bad")
    assert folders.read("good").solution


def test_check_reads_the_tasks_of_a_remote_fleet_on_a_machine_that_cannot_run_them(tmp_path, monkeypatch, capsys):
    write_task(tmp_path / "env" / "good")
    write_task(tmp_path / "env" / "gpu", environment="gpus = 1")
    write_files(tmp_path, {"fleet.yaml": "{name: far, env: ./env, provider: ray}"})
    monkeypatch.setattr(sys, "platform", "darwin")
    check.main(Namespace(file=tmp_path / "fleet.yaml", tasks=None, oracle=False))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "--  Task gpu cannot be played. It needs a GPU, which envfleet does not offer.",
        "ok  tasks: 1 of 2 can be played",
        "--  environment: not tried, since this machine cannot run images: it is not Linux",
    ]


@pytest.mark.parametrize("link", ["instruction.md", "environment", "tests/data", "solution/deep"])
def test_no_link_brings_in_a_file_of_the_launcher(tmp_path, link):
    task = write_task(tmp_path / "set" / "task")
    (tmp_path / "private").write_text("a key")
    (task / link).unlink(missing_ok=True)
    (task / link).symlink_to(tmp_path / "private")
    with pytest.raises(SpecError, match=f"{link} is a link that leads out"):
        read(tmp_path / "set")


def test_harborignore_has_gits_meaning(tmp_path):
    listed = {".harborignore": "*.log\ncache/\n", "a.log": "", "cache/x": "", "in/.harborignore": "!b.log"}
    write_task(
        tmp_path, **{f"tests/{name}": text for name, text in (listed | {"in/b.log": "", "in/c.log": ""}).items()}
    )
    assert list(map(str, read(tmp_path).tests)) == ["in", "in/b.log", "test.sh"]


def test_a_task_gets_no_credential_that_the_spec_does_not_list(tmp_path, monkeypatch):
    withheld = ["OPENAI_API_KEY", "HF_TOKEN", "db_password", "AWS_PROFILE", "ENVFLEET_SECRET", "GH_PAT", "LD_AUDIT"]
    withheld += ["GITHUB_TOKENS", "OPENAI_API"]
    logins = {"DATABASE": "postgres://me:pw@db/x", "DB": "host=h password=p", "JUDGE": "sk-" + "a1B2" * 8}
    exported = dict.fromkeys([*withheld, "COLOUR", "MAX_TOKENS", "LISTED", "UNASKED"], "x")
    for name, value in (exported | logins).items():
        monkeypatch.setenv(name, value)
    asked = [*withheld, *logins, "COLOUR", "MAX_TOKENS", "LISTED", "HOME", "NEVER_SET"]
    write_task(tmp_path / "a", "[verifier.env]\n" + "".join(f'{name} = "${{{name}:-none}}"\n' for name in asked))
    write_task(tmp_path / "broken", "$ [")
    assert variables_to_pass(tmp_path, Spec(name="a", secrets=["LISTED"])) == ["COLOUR", "MAX_TOKENS"]
    filled = read(tmp_path / "a", COLOUR="red").verifier_variables
    assert filled == dict.fromkeys(asked, "none") | {"COLOUR": "red"}


def test_a_digest_follows_a_tasks_content_and_not_its_place(tmp_path):
    first = files.digest_of(write_task(tmp_path / "a"), tmp_path)
    (shutil.copytree(tmp_path / "a", tmp_path / "b") / "results.jsonl").touch()
    assert files.digest_of(tmp_path / "b", tmp_path) == first
    (tmp_path / "b" / "tests" / "test.sh").write_text("exit")
    assert files.digest_of(tmp_path / "b", tmp_path) != first


def test_reward_json_wins_and_may_be_saved_in_any_way(tmp_path):
    assert scores_in(write_files(tmp_path, {"reward.txt": "\ufeff 0.25\r\n"})) == {"reward": 0.25}
    assert scores_in(write_files(tmp_path, {"reward.json": '{"a": true, "b": -2}'})) == {"a": 1, "b": -2}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("reward.txt", text) for text in (" ", "inf", "1e999", "1\n0", "pass", "0,5", "0" * 70_000)),
        *(("reward.json", text) for text in ("1", "{}", '{"a": "1"}', '{"a": NaN}', '{"a": null}', "[" * 60_000)),
        ("reward.json", '{"a": 1' + "0" * 400 + "}"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_reward_file_is_never_a_score(tmp_path, name, text):
    with pytest.raises(RewardError, match=name):
        scores_in(write_files(tmp_path, {"reward.txt": "1", name: text}))


@pytest.mark.parametrize(
    ("pattern", "excluded"), [("*.pyc", True), ("b/c.pyc", True), ("./a/*", True), ("./b/*", False), ("c", False)]
)
def test_an_artifacts_exclusions_are_tars(pattern, excluded):
    assert is_excluded(["a", "b", "c.pyc"], [pattern]) == excluded
