"""Image boxes through the Python client and over HTTP."""

import asyncio
import base64
import subprocess

import pytest

from core.helpers import Relay, status_is
from envfleet import RolloutLost, SpecError
from envfleet.client import internal
from envfleet.spec import SHELL_SERVICE
from fronts.helpers import Api, ready
from images import bases
from rig import Rig
from support import write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]
PADDING = 2**20


def give_empty_cache(rig):
    """Its next node begins with no images, as one on a new machine does."""
    cache = rig.folder / f"cache-{len(rig.nodes)}"
    cache.mkdir()
    (cache / "programs").symlink_to(bases.tools().crun.parents[2])
    rig.prefix = ["env", f"ENVFLEET_CACHE={cache}"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory, registry):
    """The last test replaces its node."""
    rig = Rig(tmp_path_factory.mktemp("rig"), SHELL_SERVICE, servers_per_node=8, recovery="replay")
    give_empty_cache(rig)
    with rig:
        ready(rig)
        yield rig


@pytest.fixture
def api(rig):
    return Api(rig.url, rig.token())


@pytest.fixture
def folder(tmp_path, busybox):
    """A build folder that no other test has."""
    files = {"Dockerfile": f"FROM {busybox}\nCOPY in /in\n", "in/name": tmp_path.name, "in/padding": "x" * PADDING}
    return write_files(tmp_path / "build", files)


async def test_a_build_folder_is_sent_once_for_many_rollouts(rig, folder, tmp_path):
    async def name_in_box():
        async with fleet.rollout(image=folder) as rollout:
            return await rollout.read("/in/name")

    async with Relay(rig.url) as relay, rig.connect(relay.url, token=rig.token()) as fleet:
        names = [*await asyncio.gather(*(name_in_box() for _ in range(6))), await name_in_box()]
        await internal.prepare(fleet, image=folder)
        await internal.prepare(fleet, image="Not An Image")
    assert names == [tmp_path.name.encode()] * 7
    assert PADDING < relay.sent < 2 * PADDING


async def test_a_box_is_forked_by_replay(rig, busybox, tmp_path):
    (tmp_path / "given").write_text("1")
    async with rig.connect(token=rig.token()) as fleet:
        async with fleet.rollout(image=busybox, setup_files={"/opt/a": tmp_path / "given"}) as rollout:
            await rollout.write("/opt/b", "2" * 100_000)
            await rollout.exec("cat /opt/a - > /tmp/c", stdin=b"\xff", user=65534)
            with pytest.raises(SpecError, match="no user 'absent'"):
                await rollout.exec("true", user="absent")
            async with rollout.fork() as twin:
                await rollout.exec("rm /tmp/c")
                await twin.download("/opt", tmp_path / "opt")
                assert await twin.read("/tmp/c") == b"1\xff"
        await status_is(fleet, busy=0)
    assert {file.name: file.stat().st_size for file in (tmp_path / "opt").iterdir()} == {"a": 1, "b": 100_000}


def test_http_builds_a_folder_and_runs_commands_in_its_box(rig, api, folder, tmp_path):
    tar = subprocess.check_output(["tar", "-C", folder, "-c", "."])
    image = api.ok("POST", "/v1/images", tar)["image"]
    opened = api.ok("POST", "/v1/rollouts", {"image": image, "cpus": 1, "memory": "200MB", "hold_setup": True})
    one, holder = f"/v1/rollouts/{opened['id']}", Api(rig.url, opened["token"])
    api.ok("PUT", f"{one}/files//opt/a", b"1")
    api.ok("POST", f"{one}/setup")
    command = {"command": "cat a - >> b", "cwd": "/opt", "stdin_base64": base64.b64encode(b"\xff").decode()}
    for _ in range(2):
        assert api.ok("POST", f"{one}/exec", command, Idempotency_Key="once")["exit_code"] == 0
    assert api.ok("GET", f"{one}/files/%2Fopt%2Fb") == b"1\xff"
    api.ok("PUT", f"{one}/files//opt/hidden?for_reward=1", b"key")
    done = api.ok("POST", f"{one}/exec", {"command": "cat /in/name -; ls /opt; nproc", "stdin": "\n", "user": 65534})
    assert done == {"stdout": f"{tmp_path.name}\na\nb\n1\n", "stderr": "", "exit_code": 0, "timed_out": False}
    assert holder("POST", f"{one}/exec", {"command": "true"})[0] == 403
    api.ok("DELETE", one)


def test_http_says_when_a_build_folder_must_be_sent(api):
    status, reply = api("POST", "/v1/rollouts", {"image": "build@" + "0" * 32})
    assert (status, reply["error"]["reason"]) == (409, "unsent")


async def test_a_replay_sends_the_build_folder_to_a_node_that_lacks_it(rig, folder, tmp_path):
    changing = write_files(tmp_path / "changing", {"Dockerfile": (folder / "Dockerfile").read_text(), "in/a": "1"})
    async with rig.connect() as fleet, fleet.rollout(image=folder) as rollout, fleet.rollout(image=changing) as other:
        await rollout.exec("echo kept > /note")
        (changing / "in/a").write_text("2")
        rig.nodes[0].kill()
        rig.nodes[0].wait()
        give_empty_cache(rig)
        await asyncio.to_thread(rig.start_node, "--port", rig.node_urls[0].rpartition(":")[2])
        assert (await rollout.exec("cat /note /in/name")).stdout == f"kept\n{tmp_path.name}"
        assert rollout.recoveries == 1
        with pytest.raises(RolloutLost, match="Replay failed.*may have changed"):
            await other.exec("true")
