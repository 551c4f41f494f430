"""The order of a followed rollout's requests, under random arrivals, replies and losses."""

import random
from dataclasses import dataclass

import pytest

from envfleet.balancer.snapshots.turns import Turns


@dataclass(eq=False)
class Step:
    order: str
    number: int = 0


def test_plain_requests_go_one_at_a_time_with_a_save_between():
    turns, first, second = Turns(), Step("plain"), Step("plain")
    turns.add(first)
    turns.add(second)
    assert (turns.start(), turns.can_save) == ([first], False)
    assert not turns.finish(first, 0)
    assert (turns.start(), turns.can_save) == ([], True)
    assert (turns.take_held(), turns.start()) == ([first], [second])


def test_a_reply_waits_for_the_requests_that_overlap_with_it_but_a_read_waits_for_none():
    turns, slow, quick, read = Turns(), Step("plain"), Step("overlapping"), Step("reading")
    for step in (slow, quick, Step("plain"), read):
        turns.add(step)
    assert set(turns.start()) == {slow, quick, read}
    assert turns.finish(read, 0) and not turns.finish(quick, 1)
    assert (turns.can_save, turns.held_for(3)) == (False, 2)
    turns.finish(slow, 4)
    assert (turns.can_save, turns.take_held()) == (True, [quick, slow])


@pytest.mark.parametrize("seed", range(30))
def test_each_request_is_answered_once_in_order_and_never_saved_half_done(seed):
    chance, turns = random.Random(seed), Turns()
    steps = [Step(chance.choice(["reading", "overlapping", "plain", "plain", "alone"]), n) for n in range(60)]
    unsent, running, answered, last_started = list(steps), [], [], -1
    for _ in range(5000):
        event = chance.choice(["arrive", "start", "finish", "save"] * 5 + ["lose"])
        if event == "arrive" and unsent:
            turns.add(unsent.pop(0))
        elif event == "start":
            for step in turns.start():
                running.append(step)
                if step.order != "reading":
                    assert step.number > last_started
                    last_started = step.number
            orders = [step.order for step in running if step.order != "reading"]
            assert orders.count("plain") <= 1
            assert "alone" not in orders or (len(orders) == 1 and turns.held_for(0) is None)
        elif event == "finish" and running:
            if turns.finish(step := running.pop(chance.randrange(len(running))), 0):
                assert step.order in ("reading", "alone")
                answered.append(step)
        elif event == "save" and turns.can_save:
            assert {step.order for step in running} <= {"reading"}
            answered += turns.take_held()
        elif event == "lose":
            running, last_started = [], -1
            for step in turns.take_all():
                turns.add(step)
    assert (sorted(answered, key=lambda step: step.number), len(turns)) == (steps, 0)
