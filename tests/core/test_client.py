"""What a trainer sees. Every provider must pass these."""

import asyncio
import os
import random

import pytest

from core.helpers import appears, python, sh, status_is
from envfleet import CallTimeout, FleetBusy, LimitExceeded, RewardError, RolloutLost, SpecError, WorkspaceError


async def test_an_episode(fleet):
    add = next(tool for tool in await fleet.tools() if tool.name == "add")
    assert add.description.startswith("Add n")
    assert add.input_schema["properties"] == {"n": {"type": "integer", "description": "How much."}}
    async with fleet.rollout(task={"start": 1, "greeting": "hello"}) as rollout:
        assert rollout.observation == "hello"
        assert (await rollout.call("add", {"n": 2})).text == "3"
        assert await rollout.reward("", 3, extra={"more": {"bonus": 2}}) == {"match": 1.0, "bonus": 2.0}
        assert await rollout.reward("", 4) == {"match": 0.0}
        assert rollout.logs == ["total 3", "total 3"]
    with pytest.raises(RolloutLost, match="closed"):
        await rollout.call("add", {"n": 1})
    await rollout.close()


@pytest.mark.parametrize(
    ("tool", "args", "text"),
    [
        ("boom", {}, "boom"),
        ("nope", {}, "Unknown tool"),
        ("add", {"n": "one"}, "expected integer"),
        ("add", {}, "missing n"),
        ("add", [1], "JSON object"),
    ],
)
async def test_the_models_mistakes_are_results(fleet, tool, args, text):
    async with fleet.rollout() as rollout:
        result = await rollout.call(tool, args)
        assert result.is_error and text in result.text
        assert (await rollout.call("add", {"n": 1})).text == "1"


async def test_only_a_wrong_answer_scores_zero(fleet):
    async with fleet.rollout() as wrong, fleet.rollout() as raises, fleet.rollout() as dies:
        with pytest.raises(RolloutLost, match="code 7"):
            await dies.call("die")
        with pytest.raises(RolloutLost):
            await dies.reward("", 0)
        with pytest.raises(RewardError) as caught:
            await raises.reward("raise", 0)
        assert "ZeroDivisionError" in caught.value.traceback and raises.logs == ["total 0"]
        with pytest.raises(RewardError, match="finite") as caught:
            await raises.reward("", 0, extra={"more": {"bad": None}})
        assert caught.value.scores == {"match": 1.0}
        assert await wrong.reward("", 5) == {"match": 0.0}
    with pytest.raises(RolloutLost, match="no such level"):
        await fleet.rollout(task={"fail": True})


async def test_values_arrive_as_sent(fleet):
    values = {"tool": " a\n\tb ", "timeout": None, "n": 10**30, "é😀": ["\ud800", "\0", 0.1, False, {"": {}}]}
    async with fleet.rollout() as rollout:
        assert (await rollout.call("echo", values)).structured == values
        assert (await rollout.call("say", {"text": "x" * 2**21, "times": 4})).text == "x" * 2**23
        image = {"type": "image", "data": "AAEC", "mimeType": "image/png"}
        assert (await rollout.call("python", {"code": f"result = [{image}]"})).content == [image]
        with pytest.raises(SpecError, match="not JSON"):
            await rollout.call("echo", {"x": object()})


async def test_past_the_size_limit_the_rollout_stays_usable(fleet):
    async with fleet.rollout() as rollout:
        for args in ({"text": "x" * 65 * 2**20}, {"text": "x", "times": 65 * 2**20}):
            with pytest.raises(LimitExceeded, match="64 MiB"):
                await rollout.call("say", args)
        assert (await rollout.call("add", {"n": 1})).text == "1"


async def test_interleaved_rollouts_keep_their_own_state(fleet):
    async def count():
        async with fleet.rollout() as rollout:
            for _ in range(10):
                result = await rollout.call("add", {"n": 1})
            return result.text

    assert await asyncio.gather(*(count() for _ in range(50))) == ["10"] * 50


async def test_the_next_rollout_starts_clean(fleet):
    for _ in range(10):
        async with fleet.rollout() as rollout:
            assert await python(rollout, "GLOBAL.append(1); result = len(GLOBAL)") == 1
            assert await sh(rollout, "ls -A; touch left") == ""


async def test_tool_order(fleet):
    async with fleet.rollout(task={"start": 1}) as rollout:
        plain = asyncio.create_task(rollout.call("add_after", {"n": 1, "name": "go"}))
        await appears(rollout, "started")
        second = asyncio.create_task(rollout.call("add", {"n": 1}))
        await asyncio.sleep(0)
        assert (await rollout.call("touch", {"name": "overtook"})).text == "1"
        exclusive = asyncio.create_task(rollout.call("double"))
        held = asyncio.create_task(rollout.call("touch", {"name": "held"}))
        await asyncio.sleep(0)
        await rollout.write("go", b"")
        results = await asyncio.gather(plain, second, exclusive, held)
        assert [result.text for result in results] == ["2", "3", "6", "6"]
        assert results[1].queued > results[0].queued
        assert (await rollout.call("submit")).done
        refused = await rollout.call("add", {"n": 1})
        assert refused.is_error and refused.done
        assert await rollout.reward("", 6) == {"match": 1.0}


@pytest.mark.parametrize(("tool", "args"), [("python", {"code": "while True: pass"}), ("wait_for", {"name": "never"})])
async def test_a_call_that_times_out_is_stopped(fleet, tool, args):
    async with fleet.rollout() as rollout:
        await rollout.call("wait_for", {"name": "."})
        with pytest.raises(CallTimeout):
            await rollout.call(tool, args, timeout=1)
        assert (await rollout.call("double")).text == "0"


async def test_a_full_fleet_queues_then_refuses_and_loses_no_slot(fleet):
    await status_is(fleet, slots=8, busy=0)
    held = [await fleet.rollout() for _ in range(8)]
    assert len({rollout.node for rollout in held}) == 2
    with pytest.raises(FleetBusy, match="8 of 8 slots busy"):
        await fleet.rollout(wait=0.1)
    cancelled, patient = (asyncio.ensure_future(fleet.rollout()) for _ in range(2))
    await status_is(fleet, waiting=2)
    cancelled.cancel()
    await held.pop().close()
    held.append(await patient)
    await asyncio.gather(*(rollout.close() for rollout in held))
    await status_is(fleet, busy=0, waiting=0)


async def test_counts_return_to_zero_after_cancellations_and_timeouts(fleet):
    patient, hang = 100, 0.05
    # By the trainer's own deadline, and whether the call hangs. Only a race may go either way.
    expected = {
        (patient, False): {type(None)},
        (patient, True): {CallTimeout},
        (0.2, False): {type(None), TimeoutError},
        (0.2, True): {CallTimeout, TimeoutError},
        (0.02, False): {type(None), TimeoutError},
        (0.02, True): {TimeoutError},
        (0.001, False): {type(None), TimeoutError},
        (0.001, True): {TimeoutError},
    }

    async def play(deadline, hangs):
        async with asyncio.timeout(deadline), fleet.rollout() as rollout:
            if hangs:
                await rollout.call("wait_for", {"name": "never"}, timeout=hang)
            else:
                assert (await rollout.call("wait_for", {"name": "."})).text == "0"

    plays = list(expected) * 15
    random.Random(0).shuffle(plays)
    outcomes = await asyncio.gather(*(play(*each) for each in plays), return_exceptions=True)
    for each, outcome in zip(plays, outcomes, strict=True):
        assert type(outcome) in expected[each], (each, outcome)
    await status_is(fleet, busy=0, waiting=0)


async def test_files_and_folders_round_trip(fleet, tmp_path):
    files = {"a b/é %20?#.txt": b"one", "big.bin": os.urandom(3 * 2**20), "a b/deep/ü\n.bin": os.urandom(300_000)}
    for name, data in (files | {"empty": b"", "run.sh": b"#!/bin/sh\necho ran"}).items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in" / "run.sh").chmod(0o755)
    (tmp_path / "in" / "hollow").mkdir()
    async with fleet.rollout() as rollout:
        await rollout.upload(tmp_path / "in", "data")
        assert await sh(rollout, "data/run.sh; echo more >> data/empty; touch data/hollow/../new") == "ran"
        await rollout.download("data", tmp_path / "out")
        assert await rollout.read("data/big.bin") == files["big.bin"]
    for name, data in (files | {"empty": b"more\n", "new": b""}).items():
        assert (tmp_path / "out" / name).read_bytes() == data
    assert (tmp_path / "out" / "hollow").is_dir() and os.access(tmp_path / "out" / "run.sh", os.X_OK)


async def test_nothing_outside_the_workspace_is_reached(fleet, tmp_path):
    (tmp_path / "secret").write_text("secret")
    async with fleet.rollout() as rollout:
        await sh(rollout, f"ln -s {tmp_path} out; ln -s ../.. up; mkfifo pipe; echo hi > real; ln -s $PWD/real near")
        for path in ("../x", str(tmp_path / "secret"), "a/../../x", "out/secret", "up/x", "nul\0"):
            for data in (b"small", b"large" * 2**14):
                with pytest.raises(WorkspaceError):
                    await rollout.write(path, data)
            with pytest.raises(WorkspaceError):
                await rollout.read(path)
        for path in ("pipe", "missing", "."):
            with pytest.raises(WorkspaceError):
                await rollout.read(path)
        await rollout.download(".", tmp_path / "all")
    assert (tmp_path / "secret").read_text() == "secret"
    assert {file.name: file.read_text() for file in (tmp_path / "all").iterdir()} == {"real": "hi\n", "near": "hi\n"}


async def test_a_fork_has_the_same_state_and_its_own_life(fleet):
    await status_is(fleet, busy=0)
    async with fleet.rollout(task={"start": 5}) as origin:
        await sh(origin, "echo shared > file")
        # No replay could give this again.
        mark = await python(origin, "import os; mark = os.urandom(8).hex(); result = mark")
        twin = await origin.fork()
        await origin.call("add", {"n": 1})
        await sh(origin, "echo origin > file")
    async with twin, twin.fork() as third:
        assert await python(third, "result = mark") == mark
        assert (await twin.call("add", {"n": 10})).text == "15"
        await sh(third, "echo third > file")
        assert await twin.read("file") == b"shared\n" and await sh(twin, "cat file") == "shared"
        assert await third.reward("", 5) == {"match": 1.0}
    await status_is(fleet, busy=0)


async def test_group_reward_spans_nodes_and_logs_reach_each_rollout(fleet):
    await status_is(fleet, slots=8, busy=0)
    async with fleet.rollout() as first, fleet.rollout() as second:
        assert first.node != second.node
        assert await fleet.group_reward([first, second], ["a", "bb"], [0, 0]) == [{"longest": 0}, {"longest": 1}]
        assert (first.logs, second.logs) == ([f"ranked {first.id}"], [f"ranked {second.id}"])
        with pytest.raises(RolloutLost):
            await second.call("die")
        with pytest.raises(RolloutLost):
            await fleet.group_reward([first, second], ["a", "bb"], [0, 0])
