"""What stops a call that has timed out touches no other request."""

import asyncio
import itertools
import os
import random
import select
import signal
import subprocess
import sys
import time

import pytest

from envfleet import CallTimeout, RolloutLost
from envfleet.guest import linux
from envfleet.guest.trees import Tree, Trees

ROUNDS = 8
FOR_EVER = {"seconds": 1000}


@pytest.fixture(params=["blocking", "async", "mcp"])
async def played(request, fleet, mcp_fleet):
    """A rollout, and the prefix of its tools' names."""
    async with (mcp_fleet if request.param == "mcp" else fleet).rollout() as rollout:
        yield rollout, "async_" if request.param == "async" else ""


async def time_out(rollout, prefix):
    with pytest.raises(CallTimeout):
        await rollout.call(f"{prefix}child", FOR_EVER, timeout=0.05)


async def short_child(rollout, prefix):
    result = await rollout.call(f"{prefix}child", {"seconds": 0.02})
    return result.text, result.is_error


@pytest.mark.skipif(sys.platform != "linux", reason="needs tgkill")
def test_no_other_thread_takes_an_interrupt():
    script = """
import signal, sys, threading
signal.signal(signal.SIGUSR2, lambda *_: None)
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        trees, tree = Trees(print, select.poll()), Tree(1, None)
        trees.add(tree, server.pid, 0)
        trees.interrupt(tree, time.monotonic(), signal_it=True)
        os.close(tree.handles[server.pid])
        pending = int(linux.status(f"/proc/{server.pid}/status", "SigPnd")[0], 16)
    assert pending == 1 << signal.SIGUSR2 - 1


async def test_the_next_call_is_untouched(played):
    for _ in range(ROUNDS):
        await time_out(*played)
        assert await short_child(*played) == ("exit 0", False)


@pytest.mark.parametrize("played", ["blocking", "async"], indirect=True)  # An MCP server's calls are not queued.
async def test_a_call_that_was_already_queued_is_untouched(played):
    for _ in range(ROUNDS):
        _, queued = await asyncio.gather(time_out(*played), short_child(*played))
        assert queued == ("exit 0", False)


@pytest.mark.slow
async def test_a_call_behind_one_that_an_mcp_server_will_not_leave_gets_a_fault_and_no_result(mcp_fleet):
    async with mcp_fleet.rollout() as rollout:
        _, behind = await asyncio.gather(time_out(rollout, ""), short_child(rollout, ""), return_exceptions=True)
    assert isinstance(behind, RolloutLost)
    assert behind.reason == "timeout"


async def test_a_call_does_not_go_on_from_the_command_that_was_killed(fleet):
    async with fleet.rollout() as rollout:
        for _ in range(ROUNDS):
            with pytest.raises(CallTimeout):
                await rollout.call("child_then_append", timeout=0.05)
        assert (await rollout.call("append", {"item": "a"})).text == "a"


async def test_a_reward_that_runs_a_subprocess_is_untouched(played):
    rollout, _ = played
    for _ in range(ROUNDS):
        _, scores = await asyncio.gather(time_out(*played), rollout.reward("child"))
        assert scores == {"passed": 1.0}


@pytest.mark.slow
@pytest.mark.timeout(1200)
async def test_a_thousand_timeouts_in_a_row_touch_no_other_request(fleet, mcp_fleet):
    chance, timeouts, churned = random.Random(0), 0, 0
    finished = asyncio.Event()

    async def churn():
        nonlocal churned
        while not finished.is_set():
            async with fleet.rollout() as rollout:
                assert await short_child(rollout, "") == ("exit 0", False)
            churned += 1

    async def risk_a_timeout(rollout, prefix):
        nonlocal timeouts
        tool, seconds, timeout = chance.choice(
            [
                ("sleep", chance.uniform(0.007, 0.013), 0.01),
                ("child", chance.uniform(0.004, 0.012), 0.01),
                ("child", 1000, 0.01),
                ("child", 1000, 0),
                ("sleep", 0.002, 0),
            ]
        )
        try:
            result = await rollout.call(prefix + tool, {"seconds": seconds}, timeout=timeout)
        except CallTimeout:
            timeouts += 1
        else:
            assert result.text == {"sleep": "slept", "child": "exit 0"}[tool]

    async def follow(rollout, prefix, queued=False):
        # An MCP server's calls overlap, so only a reward waits its turn there.
        if chance.random() < 0.3 or (queued and rollout is mcp):
            assert await rollout.reward("child") == {"passed": 1.0}
        else:
            assert await short_child(rollout, prefix) == ("exit 0", False)

    async with (
        asyncio.TaskGroup() as beside,
        fleet.rollout() as blocking,
        fleet.rollout() as awaiting,
        mcp_fleet.rollout() as mcp,
    ):
        beside.create_task(churn())
        for played in itertools.islice(itertools.cycle([(blocking, ""), (awaiting, "async_"), (mcp, "")]), 5000):
            if chance.random() < 0.5:
                await asyncio.gather(risk_a_timeout(*played), follow(*played, queued=True))
            else:
                await risk_a_timeout(*played)
                await follow(*played)
            if timeouts >= 1000:
                break
        finished.set()
    assert timeouts >= 1000 and churned
