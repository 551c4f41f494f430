import asyncio

import pytest

from core.helpers import python, sh, status_is
from envfleet import CallTimeout, RolloutLost
from envfleet.wire import messages
from rig import PROBE, Rig, ask


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("replay"), PROBE, recovery="replay") as rig:
        yield rig


async def kill_server(fleet, rollout):
    """From outside the client, so that the call is not part of what is replayed."""
    with pytest.raises(RolloutLost):
        await ask(fleet, messages.Call("die", {}), (await ask(fleet, messages.FindRecord(rollout.id))).id)


async def test_a_rollout_moves_when_its_node_dies(tmp_path):
    (tmp_path / "big").write_bytes(b"x" * 100_000)
    with Rig(tmp_path, PROBE, nodes=2, recovery="replay") as rig:
        async with rig.connect() as fleet, fleet.rollout(task={"start": 1}) as rollout:
            await rollout.upload(tmp_path / "big")
            await rollout.write("note", "a")
            await sh(rollout, "echo b >> note")
            await rollout.call("add", {"n": 2})
            name, before = rollout.id, rollout.node
            rig.nodes[int(before[1:])].kill()
            rig.nodes[int(before[1:])].wait()
            results = await asyncio.gather(*(rollout.call("add", {"n": 1}) for _ in range(3)))
            assert [result.text for result in results] == ["4", "5", "6"]
            assert (rollout.id, rollout.recoveries) == (name, 1) and rollout.node != before
            assert await rollout.read("note") == b"ab\n" and len(await rollout.read("big")) == 100_000
            assert (await ask(fleet, messages.FindRecord(name))).recovered


async def test_a_different_result_is_a_loss_that_says_where(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await rollout.call("add", {"n": 1})
        await python(rollout, "import random; result = random.random()")
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost, match="step 2, the call of 'python'"):
            await rollout.reward("", 1)
        await status_is(fleet, busy=0)


async def test_a_changed_file_is_a_loss(rig, tmp_path):
    (tmp_path / "input").write_text("before")
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await rollout.upload(tmp_path / "input")
        (tmp_path / "input").write_text("after")
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost, match="input has changed"):
            await rollout.read("input")


async def test_a_call_of_unknown_effect_is_not_replayed(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        with pytest.raises(CallTimeout):
            await rollout.call("wait_for", {"name": "never"}, timeout=0.2)
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost, match="effect is unknown"):
            await rollout.reward("", 0)


async def test_a_call_that_kills_its_server_is_given_up_on(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        with pytest.raises(RolloutLost, match="died 4 times"):
            await rollout.call("die")
        await status_is(fleet, busy=0, slots=4)


@pytest.mark.parametrize(
    "code",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
        "import subprocess; child = subprocess.Popen(['sleep', '999'])",
        "import socket; pair = socket.socketpair()",
    ],
)
async def test_a_server_that_cannot_be_copied_is_forked_by_checked_replay(rig, code):
    async with rig.connect() as fleet, fleet.rollout(task={"start": 3}) as origin:
        await python(origin, code)
        async with origin.fork() as twin:
            assert (await twin.call("add", {"n": 1})).text == "4" and not twin.recoveries
        await python(origin, "import random; result = random.random()")
        with pytest.raises(RolloutLost, match="could not be copied .* another result"):
            await origin.fork()
        assert (await origin.call("add", {"n": 0})).text == "3"
        await status_is(fleet, busy=1)


@pytest.mark.parametrize("sandbox", ["auto", "none"])
async def test_a_copy_has_its_own_open_files_and_the_same_random_stream(tmp_path, sandbox):
    with Rig(tmp_path, PROBE, sandbox=sandbox) as rig:
        async with rig.connect() as fleet, fleet.rollout() as origin:
            await python(origin, "import random; log = open('log', 'w'); log.write('a'); result = random.random()")
            await origin.call("wait_for", {"name": "log"})
            async with origin.fork() as twin:
                for rollout, letter in ((origin, "b"), (twin, "c")):
                    await python(rollout, f"log.write({letter!r}); log.close()")
                assert (await origin.read("log"), await twin.read("log")) == (b"ab", b"ac")
                assert len({await python(each, "result = random.random()") for each in (origin, twin)}) == 1
                assert (await twin.call("wait_for", {"name": "log"})).text == "0"


async def test_without_a_sandbox_a_kept_path_does_not_lead_back_to_the_origin(tmp_path):
    with Rig(tmp_path, PROBE, sandbox="none") as rig:
        async with rig.connect() as fleet, fleet.rollout() as origin:
            await python(origin, "kept = self.workspace / 'file'; kept.write_text('origin')")
            async with origin.fork() as twin:
                await python(twin, "kept.write_text('twin')")
                assert (await origin.read("file"), await twin.read("file")) == (b"origin", b"twin")
