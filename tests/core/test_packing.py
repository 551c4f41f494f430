"""Admission by memory and placement by image, as pure logic."""

import random

import pytest

from envfleet.balancer.placement import Placement
from envfleet.isolation.machine import Supply
from envfleet.node.packing import GUESS_HALF_LIFE, Packing
from envfleet.wire import room as rooms
from envfleet.wire.messages import Needs, Room

MB, GB = 2**20, 2**30
TOTAL, STEP = 16 * GB, 0.5


class Node:
    """A machine whose rollouts use what `use` says of their age, with a queue that never ends."""

    def __init__(self, needs, use, lifetime, slots=1000):
        self.packing, self.ages, self.count = Packing(4, Supply(TOTAL, TOTAL)), {}, 0
        self.needs, self.use, self.lifetime, self.slots = needs, use, lifetime, slots
        self.least_free = TOTAL

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            while len(self.ages) < self.slots and rooms.fits(self.packing.room(not self.ages), self.needs):
                self.count += 1
                self.ages[str(self.count)] = 0
                self.packing.admit(str(self.count), self.needs)
            self.ages = {name: age + STEP for name, age in self.ages.items()}
            for name in [name for name, age in self.ages.items() if age > self.lifetime]:
                del self.ages[name]
                self.packing.release(name)
            used = {name: self.use(name, age) for name, age in self.ages.items()}
            self.least_free = min(self.least_free, free := TOTAL - sum(used.values()))
            self.packing.observe(STEP, Supply(free, TOTAL), used, [])
        return self


def test_idle_boxes_fill_the_slots_though_they_ask_for_more_than_there_is():
    node = Node(Needs(("image",), memory=2 * GB), lambda name, age: 2 * MB, lifetime=600)
    assert len(node.run(STEP).ages) == 6
    assert len(node.run(10 * GUESS_HALF_LIFE).ages) == 1000 and node.packing.fits > 1000


@pytest.mark.parametrize("seed", range(5))
def test_boxes_that_grow_early_never_eat_into_the_reserve_and_use_most_of_the_rest(seed):
    draw = random.Random(seed)
    peak, grows_at, lifetime = draw.randint(100, 600) * MB, draw.uniform(0, 3), draw.uniform(10, 40)
    node = Node(Needs(("image",), memory=GB), lambda name, age: peak if age > grows_at else MB, lifetime).run(150)
    assert TOTAL * 0.1 < node.least_free < TOTAL * 0.35
    assert abs(node.packing.fits - len(node.ages)) <= max(node.packing.fits // 5, 2)


def test_a_peak_that_is_over_still_counts():
    node = Node(Needs(("image",), memory=GB), lambda name, age: GB if age <= 1 else MB, lifetime=600).run(100)
    assert len(node.ages) == 12


def test_light_rollouts_get_in_on_a_machine_that_other_programs_have_nearly_filled():
    packing = Packing(4, Supply(GB, TOTAL))
    packing.observe(STEP, Supply(GB, TOTAL), {}, [10 * MB] * 8)
    assert rooms.fits(packing.room(empty=False), rooms.NO_NEEDS)
    packing.observe(STEP, Supply(GB, TOTAL), {}, [GB] * 8)
    assert not rooms.fits(packing.room(empty=False), rooms.NO_NEEDS)
    assert rooms.fits(packing.room(empty=False, shared=True), rooms.NO_NEEDS)


def test_how_many_fit_is_forgotten_once_the_rollouts_are_light():
    node = Node(Needs(("image",), memory=GB), lambda name, age: GB, lifetime=600).run(10)
    for name in node.ages:
        node.packing.release(name)
    assert node.packing.fits == 12
    node.packing.observe(STEP, Supply(TOTAL, TOTAL), {}, [MB])
    assert node.packing.fits is None


def room(memory, empty=False):
    return Room(memory, empty, {}, most_cpus=4, most_memory=100)


def test_a_node_with_the_image_goes_first_unless_it_is_under_pressure():
    placement = Placement(lambda node, needs: {"has": 2, "coming": 1}.get(node, 0))
    for node, free in (("lacks", 9), ("coming", 2), ("has", 1)):
        placement.offer(node, free, room(100 * GB))
    assert [placement.take(Needs(("image",))) for _ in range(4)] == ["has", "coming", "coming", "lacks"]
    placement.offer("has", 5, room(100 * GB), under_pressure=True)
    assert placement.take(Needs(("image",))) == "lacks"


def test_a_node_that_cannot_get_an_image_is_left_to_other_rollouts():
    placement = Placement(lambda node, needs: None if needs.images else 0)
    placement.offer("unfit", 2, room(100 * GB))
    placement.enqueue("boxed", "client", Needs(("image",)))
    placement.enqueue("light", "client", rooms.NO_NEEDS)
    assert placement.assign() == [("light", "unfit")] and not placement.short_of_memory


@pytest.mark.parametrize("seed", range(20))
def test_no_node_is_overfilled_and_a_large_rollout_waits_no_longer_than_small_ones_last(seed):
    draw, placement = random.Random(seed), Placement(lambda node, needs: 0)
    open_on = {f"n{number}": [] for number in range(draw.randint(1, 4))}  # The end and the size of each rollout.
    sizes, longest, placed_at = {}, 10, None
    for now in range(20 + 2 * longest):
        arrivals = [(f"{now}-{number}", draw.choice("ab"), draw.randint(5, 20)) for number in range(10)]
        for name, client, size in arrivals + [("large", "c", 90)] * (now == 20):
            sizes[name] = size
            placement.enqueue(name, client, Needs(memory=size))
        for node, rollouts in open_on.items():
            rollouts[:] = [(end, size) for end, size in rollouts if end > now]
            placement.offer(node, 50, room(100 - sum(size for _, size in rollouts), empty=not rollouts))
        for name, node in placement.assign():
            open_on[node].append((now + draw.randint(1, longest), sizes[name]))
            placed_at = now if name == "large" else placed_at
        assert all(sum(size for _, size in rollouts) <= 100 for rollouts in open_on.values())
    assert placed_at is not None


def test_small_rollouts_pass_a_large_one_on_the_nodes_that_are_not_kept_for_it():
    placement = Placement(lambda node, needs: 0)
    placement.offer("roomy", 9, room(60))
    placement.offer("tight", 9, room(20))
    for name, size in (("large", 90), ("a", 10), ("b", 10), ("c", 10)):
        placement.enqueue(name, "client", Needs(memory=size))
    assert placement.assign() == [("a", "tight"), ("b", "tight")] and placement.short_of_memory
    placement.offer("roomy", 9, room(100))
    assert placement.assign() == [("large", "roomy"), ("c", "roomy")] and not placement.short_of_memory
