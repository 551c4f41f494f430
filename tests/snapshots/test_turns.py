"""The order of a followed rollout's requests, under random arrivals, replies and losses."""

import random
from dataclasses import dataclass

import pytest

from envfleet.balancer.snapshots.turns import Turns

CHANGING = {"plain", "overlapping", "upload"}
IN_TURN = {"plain", "overlapping", "alone"}


@dataclass(eq=False)
class Step:
    order: str
    number: int = 0


def added(*orders):
    turns, steps = Turns(), [Step(order) for order in orders]
    for step in steps:
        turns.add(step)
    return turns, *steps


def test_plain_requests_go_one_at_a_time_with_a_save_between():
    turns, first, second = added("plain", "plain")
    assert (turns.start(0), turns.can_save) == ([first], False)
    assert not turns.finish(first, 0)
    assert (turns.start(0), turns.can_save) == ([], True)
    assert (turns.take_held(), turns.start(0)) == ([first], [second])


def test_a_reply_waits_for_the_requests_that_overlap_with_it():
    turns, slow, quick, _, upload, touch = added("plain", "overlapping", "plain", "upload", "touching")
    assert set(turns.start(0)) == {slow, quick, upload, touch}
    assert turns.finish(touch, 0) and not turns.finish(quick, 1) and not turns.finish(upload, 2)
    assert (turns.can_save, turns.held_up_for(3)) == (False, 2)
    turns.finish(slow, 4)
    assert (turns.can_save, turns.take_held(), turns.held_up_for(4)) == (True, [quick, upload, slow], None)


@pytest.mark.parametrize("unsaved", [False, True])
def test_a_read_waits_for_what_runs_unless_the_rollout_is_unsaved(unsaved):
    turns, running, queued = added("plain", "plain")
    turns.start(0)
    turns.add(read := Step("reading"))
    assert (turns.start(1, unsaved), turns.held_up_for(3)) == (([read], None) if unsaved else ([], 2))
    turns.finish(running, 4)
    turns.take_held()
    assert turns.start(4) == ([queued] if unsaved else [read, queued])


@pytest.mark.parametrize("seed", range(30))
def test_each_request_is_answered_once_in_order_and_never_saved_half_done(seed):
    chance, turns = random.Random(seed), Turns()
    steps = [Step(chance.choice([*sorted(CHANGING | IN_TURN), "plain", "reading", "touching"]), n) for n in range(60)]
    unsent, running, held, answered, last_started = list(steps), [], [], [], -1
    for _ in range(5000):
        event = chance.choice(["arrive", "start", "finish", "save"] * 5 + ["lose"])
        if event == "arrive" and unsent:
            turns.add(unsent.pop(0))
        elif event == "start":
            for step in turns.start(0):
                others = {other.order for other in running + held}
                assert not (step.order in ("reading", "alone") and others & CHANGING)
                assert not (step.order in CHANGING | IN_TURN and "alone" in others)
                assert not (step.order == "plain" and "plain" in others)
                running.append(step)
                if step.order in IN_TURN:
                    assert step.number > last_started
                    last_started = step.number
        elif event == "finish" and running:
            passes = turns.finish(step := running.pop(chance.randrange(len(running))), 0)
            assert passes == (step.order not in CHANGING)
            (answered if passes else held).append(step)
        elif event == "save" and turns.can_save:
            assert not {step.order for step in running} & CHANGING
            assert turns.take_held() == held
            answered, held = answered + held, []
        elif event == "lose":
            running, held, last_started = [], [], -1
            answered += turns.start_over(cannot_repeat=lambda step: step.order == "reading")
    assert (sorted(answered, key=lambda step: step.number), len(turns)) == (steps, 0)
