"""What a task asks of its rollout. The task's number picks its special step, and `chance` the details."""

import asyncio

from chaos.ledger.environment import FOR_EVER
from envfleet import RolloutLost

_TIMEOUT_SECONDS = 0.1
_LARGE_BYTES = 300_000  # A link sends messages of over 256 KiB in pieces.
_HUGE_BYTES = 4_000_000
_BYTES_PER_COPY = 30  # Of the tool's result, at the least.


async def play_task(checked, number, chance):
    """Returns the special step that it played, or None."""
    await checked.upload(chance.randbytes(chance.choice([10, 1000, 200_000])).hex())
    await plain_calls(checked, "before", chance)
    special = SPECIAL_STEPS.get(number % 20)
    if special:
        await special(checked, chance)
    await plain_calls(checked, "after", chance)
    await checked.score()
    await checked.read_back()
    return special


async def plain_calls(checked, label, chance):
    for _ in range(chance.randint(1, 3)):
        await checked.enter(label, pause=chance.choice([0, 0, 0.02, 0.1, 0.3]), leave_child=chance.random() < 0.02)
        await asyncio.sleep(chance.choice([0, 0.05]))


async def fork(checked, chance):
    async with checked.rollout.fork() as forked:
        twin = checked.twin(forked)
        await plain_calls(twin, "twin", chance)
        await twin.score()


async def large_call(checked, chance):
    await checked.enter("large", **_large_arguments(chance))


async def calls_together(checked, chance):
    large = checked.enter("together-large", **_large_arguments(chance))
    await _together(large, checked.enter("together-small"), checked.enter("together-small"))


async def timeout_then_call(checked, chance):
    await _call_that_may_time_out(checked, chance)
    await checked.enter("after-timeout", run_child=True)
    await checked.score(run_child=True)


async def timeout_then_reward(checked, chance):
    await _call_that_may_time_out(checked, chance)
    await checked.score(run_child=True)
    await checked.enter("after-timeout", run_child=True)


async def timeout_with_call_queued(checked, chance):
    await _together(_call_that_may_time_out(checked, chance), checked.enter("behind-timeout", run_child=True))
    await checked.score(run_child=True)


# By the task's number, modulo 20.
SPECIAL_STEPS = {
    0: fork,
    3: timeout_then_call,
    6: large_call,
    9: timeout_then_reward,
    12: calls_together,
    15: timeout_with_call_queued,
    18: calls_together,
}


async def _call_that_may_time_out(checked, chance):
    """Half of the children never end. The others end within moments of the timeout, on either side."""
    seconds = chance.choice([FOR_EVER, _TIMEOUT_SECONDS + chance.uniform(-0.015, 0.005)])
    await checked.wait_for_child(seconds, _TIMEOUT_SECONDS)


def _large_arguments(chance):
    request, result = chance.choices([_LARGE_BYTES, _HUGE_BYTES], weights=[9, 1], k=2)
    return {"padding": chance.randbytes(request // 2).hex(), "copies": result // _BYTES_PER_COPY}


async def _together(*calls):
    """Send calls at once and wait for all of them. A lost rollout must not hide another call's error."""
    errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error is not None]
    unexpected = [error for error in errors if not isinstance(error, RolloutLost)]
    if errors:
        raise (unexpected or errors)[0]
