"""A value arrives as sent or is refused at once, and text that is handed over can be encoded."""

import dataclasses
import datetime
import math

import pytest

from envfleet import FleetError, RewardError, SpecError
from guarantees.helpers import HALF, reply_line

NOT_FINITE = {"numbers": [math.inf, -math.inf, math.nan]}
CYCLE = []
CYCLE.append(CYCLE)
unsendable = pytest.mark.parametrize(
    "value",
    [b"bytes", {1, 2}, datetime.date(2020, 1, 2), {1: "one"}, CYCLE],
    ids=["bytes", "set", "date", "key", "cycle"],
)


@dataclasses.dataclass
class Point:
    x: int
    y: tuple


async def as_task(fleet, value):
    async with fleet.rollout({"value": value}) as rollout:
        return (await rollout.call("show_task")).text.removeprefix("{'value': ").removesuffix("}")


async def as_argument(fleet, value):
    async with fleet.rollout() as rollout:
        return (await rollout.call("show", {"value": value})).text


async def as_ground_truth(fleet, value):
    async with fleet.rollout() as rollout:
        await rollout.reward("show", value)
        return rollout.logs[-1]


every_way = pytest.mark.parametrize("arrival", [as_task, as_argument, as_ground_truth])


@every_way
@pytest.mark.parametrize("value", [NOT_FINITE, [NOT_FINITE, HALF, 2**70]], ids=["alone", "with other rare values"])
async def test_infinity_and_nan_arrive_as_sent(fleet, arrival, value):
    assert await arrival(fleet, value) == ascii(value)


@every_way
async def test_tuples_and_dataclasses_arrive_as_lists_and_dicts(fleet, arrival):
    assert await arrival(fleet, (1, Point(2, (3,)))) == "[1, {'x': 2, 'y': [3]}]"


@unsendable
async def test_a_task_that_would_change_is_refused_with_its_path(fleet, value):
    with pytest.raises(SpecError) as caught:
        await fleet.rollout({"a": [0, value]})
    assert "task['a'][1]" in str(caught.value)


@unsendable
async def test_any_other_value_that_would_change_is_refused_with_its_path_and_the_rollout_goes_on(fleet, value):
    held = {"a": [0, value]}
    async with fleet.rollout() as rollout:
        for path, send in {
            "args['a'][1]": lambda: rollout.call("show", held),
            "completion['a'][1]": lambda: rollout.reward(held),
            "ground_truth['a'][1]": lambda: rollout.reward("", held),
            "extra['a'][1]": lambda: rollout.reward("", "", held),
            "ground_truths[0]['a'][1]": lambda: fleet.group_reward([rollout], [""], [held]),
        }.items():
            with pytest.raises(SpecError) as caught:
                await send()
            assert path in str(caught.value)
        assert await rollout.reward("", "") == {"match": 1.0}


def assert_encodable(*texts):
    for text in texts:
        assert b"half" in text.encode()


async def test_a_results_text_and_logs_can_be_encoded(fleet):
    async with fleet.rollout() as rollout:
        result = await rollout.call("echo", {"value": f"half {HALF}"})
        assert_encodable(result.text, result.content[0]["text"], rollout.logs[0])


async def test_a_structured_result_stays_as_sent_while_its_text_can_be_encoded(fleet):
    value = {"half": [HALF], HALF: 1}
    async with fleet.rollout() as rollout:
        result = await rollout.call("echo", {"value": value})
    assert result.structured == value
    assert_encodable(result.text, result.content[0]["text"])


async def test_a_text_observation_can_be_encoded(fleet):
    async with fleet.rollout({"observation": f"half {HALF}"}) as rollout:
        assert_encodable(rollout.observation)


async def test_errors_can_be_encoded(fleet):
    text = f"half {HALF}"
    async with fleet.rollout() as rollout:
        assert_encodable((await rollout.call("complain", {"text": text})).text, (await rollout.call(text)).text)
        with pytest.raises(RewardError) as reward:
            await rollout.reward("append and raise", text)
        with pytest.raises(FleetError) as fault:
            await rollout.call("complain", {"text": text, "is_fault": True})
    assert_encodable(str(reward.value), reward.value.traceback, str(fault.value), fault.value.message)


async def test_the_system_prompt_can_be_encoded(fleet):
    assert (await fleet.system_prompt()).encode().startswith(b"prompt")


async def test_a_tools_description_can_be_encoded(mcp_fleet):
    assert_encodable((await mcp_fleet.tools())[0].description)


async def test_an_mcp_servers_text_can_be_encoded_while_its_structured_result_stays_as_sent(mcp_fleet):
    line = reply_line(result={"content": [{"type": "text", "text": f"half {HALF}"}], "structuredContent": {"a": HALF}})
    async with mcp_fleet.rollout() as rollout:
        result = await rollout.call("reply_with", {"line": line})
    assert_encodable(result.text, result.content[0]["text"])
    assert result.structured == {"a": HALF}


@pytest.mark.parametrize("value", [HALF, {HALF: 1}, [math.inf], math.nan], ids=["surrogate", "key", "inf", "nan"])
async def test_an_argument_that_mcp_cannot_carry_is_the_models_mistake(mcp_fleet, value):
    async with mcp_fleet.rollout() as rollout:
        assert (await rollout.call("show", {"value": value})).is_error
        assert (await rollout.call("show", {"value": 1})).text == "1"
