"""A slot is held for as long as somebody wants its rollout, and no longer."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from envfleet import RolloutLost
from fronts.helpers import ready
from guarantees.helpers import AWKWARD, OPEN, api_of, call, mcp_call, serving
from rig import Rig
from small_disk import small_disk
from support import until

TRAINER = """
import sys, envfleet
url, token, gate = sys.argv[1:]
with envfleet.sync.connect(url, token=token) as fleet, fleet.rollout() as rollout:
    print(rollout.id, flush=True)
    rollout.call("wait_at", {"gate": gate}, timeout=86400)
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("slots"), AWKWARD, lease_timeout=4, sandbox="none") as rig:
        yield rig


def outcome(api, rollout):
    return api.ok("GET", f"{OPEN}/{rollout}")["outcome"]


def kept_at_gate_for_over_a_lease(api, gate, request):
    """The request's reply. It waits until a rollout that was opened after it began has expired."""
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(request)
        try:
            until(lambda: (gate / "reached").exists() or reply.done())
            witness = api.ok("POST", OPEN, {})["id"]
            until(lambda: outcome(api, witness) == "expired")
        finally:
            (gate / "open").touch()
        return reply.result()


@pytest.mark.slow
def test_a_killed_trainers_running_call_does_not_hold_its_lease(rig, api, tmp_path):
    command = [sys.executable, "-c", TRAINER, rig.url, rig.token(), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            rollout = trainer.stdout.readline().strip()
            until((tmp_path / "reached").exists)
        finally:
            trainer.kill()
    until(lambda: api.busy() == 0, timeout=60)
    assert outcome(api, rollout) == "expired"


@pytest.mark.slow
def test_an_http_caller_that_waits_on_a_long_call_keeps_its_rollout(api, tmp_path):
    rollout = api.ok("POST", OPEN, {})["id"]
    _, body = kept_at_gate_for_over_a_lease(api, tmp_path, lambda: call(api, rollout, "wait_at", gate=str(tmp_path)))
    assert body["text"] == "passed" and call(api, rollout, "append", item="a")[1]["text"] == "a"


@pytest.mark.slow
def test_an_mcp_caller_that_waits_on_a_long_call_keeps_its_rollout(api, tmp_path):
    url = api.url + api.ok("POST", OPEN, {})["mcp_path"]
    reply = kept_at_gate_for_over_a_lease(api, tmp_path, lambda: mcp_call(url, "wait_at", gate=str(tmp_path)))
    assert reply["result"]["content"][0]["text"] == "passed"
    assert mcp_call(url, "append", item="a")["result"]["content"][0]["text"] == "a"


@pytest.mark.slow
def test_a_setup_that_outlasts_the_lease_keeps_its_rollout(api, tmp_path):
    task = {"gate": str(tmp_path)}
    opened = kept_at_gate_for_over_a_lease(api, tmp_path, lambda: api.ok("POST", OPEN, {"task": task}))
    assert call(api, opened["id"], "append", item="a")[1]["text"] == "a"


@pytest.mark.parametrize("headers", [{}, {"Idempotency_Key": "dies once"}], ids=["plain", "keyed"])
def test_an_http_open_goes_elsewhere_when_its_server_dies_in_setup(api, tmp_path, headers):
    opened = api.ok("POST", OPEN, {"task": {"die_once": str(tmp_path / "died")}}, **headers)
    assert (tmp_path / "died").exists() and call(api, opened["id"], "append", item="a")[1]["text"] == "a"


def test_a_setup_that_always_kills_its_server_is_given_up_on_over_http(api):
    status, body = api("POST", OPEN, {"task": {"die": True}})
    assert (status, body["error"]["reason"]) == (410, "attempts")


async def test_a_setup_that_always_kills_its_server_is_given_up_on_in_python(fleet):
    with pytest.raises(RolloutLost) as caught:
        await fleet.rollout({"die": True})
    assert caught.value.reason == "attempts"


@pytest.mark.parametrize("lacking", ["inodes", pytest.param("bytes", marks=pytest.mark.slow)])
def test_a_fork_that_fails_on_a_full_disk_leaks_no_slot(tmp_path, lacking):
    rig = Rig(tmp_path, AWKWARD, servers_per_node=2, lease_timeout=600, sandbox="none")
    with small_disk(tmp_path / "n0", "64m") as disk:  # So large that the origin is not to blame when it is full.
        rig.prefix = disk.prefix
        with rig:
            ready(rig)
            api = api_of(rig)
            origin = api.ok("POST", OPEN, {})["id"]
            api.ok("PUT", f"{OPEN}/{origin}/files/data", b"x" * 2**20)
            disk.fill() if lacking == "bytes" else disk.use_up_inodes()
            for _ in range(3):
                status, body = api("POST", f"{OPEN}/{origin}/fork", {})
                assert (status, body["error"]["reason"]) == (409, "uncopied") and "space" in body["error"]["message"]
                until(lambda: api.busy() == 1)
            disk.free()
            twin = api.ok("POST", f"{OPEN}/{origin}/fork", {})["id"]
            assert len(api.ok("GET", f"{OPEN}/{twin}/files/data")) == 2**20


def test_a_program_that_ends_with_a_rollout_open_in_a_task_does_not_hang(rig):
    script = """
import asyncio, sys, envfleet
async def hold(fleet, opened):
    async with fleet.rollout():
        opened.set()
        await asyncio.Event().wait()
async def main():
    global connection, task
    connection, opened = envfleet.connect(sys.argv[1], token=sys.argv[2]), asyncio.Event()
    task = asyncio.create_task(hold(await connection.__aenter__(), opened))
    await opened.wait()
asyncio.run(main())
print("ended")
"""
    done = subprocess.run([sys.executable, "-c", script, rig.url, rig.token()], capture_output=True, timeout=120)
    assert done.stdout == b"ended\n", done.stderr
