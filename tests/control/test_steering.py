"""The controller, one story at a time, in simulated time."""

import errno

import pytest

from envfleet import LaunchError, LimitExceeded
from envfleet.controller.providers.base import Offer
from envfleet.controller.record import CommandAnswer

SPOT, OTHER_SPOT, ON_DEMAND = Offer(1.0, region="a", spot=True), Offer(1.5, region="b", spot=True), Offer(3.0)


@pytest.mark.parametrize("total", [1, 30])
def test_a_budget_warns_then_drains_and_most_of_it_is_used(new_world, total):
    world = new_world(nodes=3, budget={"total": total})
    world.demand = 12
    while world.record.live:
        world.run(10)
    assert [node.phase for node in world.record.nodes] == ["draining"] * 3
    assert isinstance(world.record.cause(), LimitExceeded) and "budget" in world.record.cause().message
    assert ["budget" in text for _, text in world.record.warnings] == [True]
    assert not world.run(200).billing()
    assert total - 0.5 < world.bill() <= total


def test_a_budget_too_small_for_one_boot_launches_nothing(new_world):
    world = new_world(budget={"total": 0.1}).run(10)
    assert not world.hosts and "does not pay for one node" in world.record.cause().message


def test_an_unknown_price_is_not_free(new_world):
    with pytest.raises(LaunchError, match="unknown"):
        new_world([Offer(None)], budget={"total": 5})
    assert new_world([Offer(None), ON_DEMAND], budget={"hourly": 5}).record.offers == [ON_DEMAND]
    world = new_world([Offer(None)]).run(200)
    assert world.serving() and world.record.cost(world.now)["spent_usd"] is None


def test_the_hourly_budget_bounds_replacements_too(new_world):
    world = new_world([SPOT, ON_DEMAND], nodes=3, budget={"hourly": 4}).run(200)
    world.no_capacity = {SPOT}
    world.preempt("n1")
    assert world.run(300).serving() == ["n2", "n3"] and "hourly" in world.record.shortfall
    world.preempt("n2")
    assert sorted(host.offer.hourly_usd for host in world.run(300).billing()) == [1, 3]


def test_a_lost_node_is_replaced_alone_from_the_next_market_that_has_one(new_world):
    world = new_world([SPOT, OTHER_SPOT, ON_DEMAND], nodes=3).run(200)
    world.no_capacity = {SPOT, OTHER_SPOT}
    world.preempt("n2")
    assert world.run(300).serving()[:2] == ["n1", "n3"]
    assert [host.offer for host in world.billing()] == [SPOT, SPOT, ON_DEMAND]


def test_nodes_spread_over_the_entries_and_launch_a_few_at_a_time(new_world):
    world = new_world([Offer(1.0), Offer(2.0), Offer(5.0, entry=1)], nodes=6).run(10)
    assert len(world.hosts) == 4
    assert [host.offer.hourly_usd for host in world.run(10).hosts.values()] == [1, 5] * 3
    world.hosts["n5"].frozen = world.hosts["n6"].frozen = True
    assert world.run(120).record.phase == "serving" and len(world.serving()) == 4


def test_a_node_with_a_spot_notice_is_replaced_while_it_still_drains(new_world):
    world = new_world(nodes=1, servers_per_node=40)
    world.demand = 40
    world.run(200).hosts["n1"].draining = True
    assert [node.phase for node in world.run(150).record.nodes] == ["draining", "serving"]


def test_a_frozen_node_gets_time_to_come_back(new_world):
    world = new_world(nodes=2).run(200)
    world.hosts["n1"].frozen = True
    assert world.run(100).serving() == ["n1", "n2"]
    assert world.run(200).serving() == ["n2", "n3"]


def test_a_blocked_port_is_named(new_world):
    world = new_world()
    world.blocked = True
    assert not world.run(700).billing()
    assert "n1" in str(world.record.cause()) and ":8700" in str(world.record.cause())


def test_no_capacity_anywhere_is_its_own_error(new_world):
    world = new_world([SPOT, ON_DEMAND], nodes=6)
    world.no_capacity = {SPOT, ON_DEMAND}
    assert world.run(100).record.cause().reason == "capacity"


@pytest.mark.parametrize(("reason", "rented", "serving"), [("sandbox", 2, 0), ("launch", 3, 2)])
def test_only_a_node_that_cannot_make_boxes_ends_the_launch_at_once(new_world, reason, rented, serving):
    world = new_world(nodes=2)
    world.refusing = {"n1": reason}
    assert (len(world.run(600).hosts), len(world.billing())) == (rented, serving)


def test_replacements_that_keep_failing_end_the_fleet(new_world):
    world = new_world(nodes=2)
    world.demand = 1
    world.run(200).broken = True
    world.preempt("n1")
    world.preempt("n2")
    assert "setup.sh" in world.run(3600).record.cause().message
    assert len(world.hosts) <= 12


def test_an_idle_fleet_ends_and_its_nodes_are_not_replaced(new_world):
    world = new_world(nodes=3).run(2400)
    assert world.record.cause().reason == "idle" and len(world.hosts) == 3 and not world.billing()


@pytest.mark.parametrize("heard", [False, True])
def test_a_node_that_ended_for_want_of_work_returns_only_when_rollouts_queue(new_world, heard):
    world = new_world(nodes=2)
    world.demand, world.hears_endings = 1, heard
    assert world.run(5000).serving() == ["n1"] and len(world.hosts) == 2
    world.demand = 8
    assert world.run(200).serving() == ["n1", "n3"]


def test_the_lifetime_holds_under_traffic_and_for_late_replacements(new_world):
    world = new_world(nodes=2, max_lifetime="1h")
    world.demand = 8
    world.run(3000).preempt("n1")
    assert {host.deadline for host in world.run(200).billing()} == {world.record.created + 3600}
    assert not world.run(410).billing() and world.record.cause().reason == "lifetime"


def test_an_elastic_fleet_grows_from_nothing_and_drains_back(new_world):
    world = new_world(nodes={"min": 0, "max": 5}).run(600)
    assert world.record.live and not world.billing()
    world.demand = 100
    assert len(world.run(200).serving()) == 5
    world.demand = 3
    assert len(world.run(600).serving()) == 1


def test_an_elastic_fleet_counts_what_its_nodes_memory_holds(new_world):
    world = new_world(nodes={"min": 1, "max": 9}).run(200)
    world.demand, world.fits = 8, 2
    assert len(world.run(600).serving()) == 4 and not world.waiting
    world.fits = 4
    assert len(world.run(900).serving()) == 2


def test_an_elastic_fleet_grows_for_a_rollout_that_waits_for_memory(new_world):
    world = new_world(nodes={"min": 1, "max": 2}).run(200)
    world.demand = 2
    assert len(world.run(300).serving()) == 1
    world.short_of_memory = True
    assert len(world.run(300).serving()) == 2


def test_a_failed_update_takes_updated_nodes_back(new_world):
    world = new_world(nodes=2).run(200)
    serial = world.apply(envs={"BREAKS": "n2"})
    assert world.run(20).hosts["n1"].revision == {"BREAKS": "n2"} and not world.record.answers
    assert "Bad import" in world.run(100).record.answer_to(serial).error
    assert [host.revision for host in world.billing()] == [{}, {}] and world.record.spec.envs == {}


def test_each_command_takes_effect_and_gets_its_own_answer(new_world):
    world = new_world(nodes=2).run(200)
    broken, good, scaled = world.apply(envs={"BREAKS": "n2"}), world.apply(envs={"A": "1"}), world.scale(3)
    world.run(400)
    assert [bool(world.record.answer_to(serial).error) for serial in (broken, good, scaled)] == [True, False, False]
    assert [host.revision for host in world.billing()] == [{"A": "1"}] * 3 and not world.commands


def test_an_update_goes_on_under_the_next_controller(new_world):
    world = new_world(nodes=3).run(200)
    serial = world.apply(envs={"A": "1"})
    assert not world.run(20).record.answers
    world.restart_controller()
    assert world.run(100).record.answers == [CommandAnswer(serial)]
    assert [host.revision for host in world.billing()] == [{"A": "1"}] * 3


def test_an_update_cannot_lower_a_budget_that_another_has_just_raised(new_world):
    world = new_world(budget={"total": 10}).run(200)
    world.apply(budget={"total": 30, "hourly": None})
    lower = world.apply(budget={"total": 20, "hourly": None})
    assert "budget.total" in world.run(100).record.answer_to(lower).error and world.record.spec.budget.total == 30


def test_a_stalled_controller_does_not_end_a_fleet_that_was_in_use_meanwhile(new_world):
    world = new_world(nodes=1, idle_timeout=300).run(200)
    world.demand = 2
    assert world.stall_controller(1000).run(100).serving() == ["n1"] and world.record.live


def test_a_stalled_controller_does_not_blame_a_node_for_its_own_stall(new_world):
    world = new_world(nodes=2).run(200)
    world.hosts["n1"].frozen = True
    world.run(20).hosts["n1"].frozen = False
    assert world.stall_controller(1000).run(100).serving() == ["n1", "n2"]


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_controller_whose_own_network_is_down_blames_no_node(new_world, nodes):
    world = new_world(nodes=nodes, idle_timeout="1h").run(200)
    world.network_down = True
    world.run(1200).network_down = False
    assert len(world.run(200).serving()) == len(world.hosts) == nodes and not world.record.warnings


@pytest.mark.parametrize(("nodes", "kept_for"), [(1, 100), (3, 800)])
def test_nodes_that_are_all_silent_while_their_cloud_answers_are_replaced_in_the_end(new_world, nodes, kept_for):
    world = new_world(nodes=nodes).run(200)
    for host in world.hosts.values():
        host.frozen = True
    assert world.run(kept_for).serving()[0] == "n1"
    assert world.run(400).serving() == [f"n{nodes + number}" for number in range(1, nodes + 1)]


def test_a_machine_whose_launch_failed_is_looked_for_twice(new_world):
    world = new_world()
    world.broken = True
    assert world.run(100).removals == ["n1", "n1"]


def test_on_a_full_disk_nodes_are_extended_and_removed_and_none_is_launched(new_world):
    world = new_world(nodes=2, budget={"total": 100})
    world.demand = 8
    deadline = world.run(200).hosts["n1"].deadline
    world.record.disk_full = True
    world.hosts["n2"].frozen = True
    assert world.run(1000).hosts["n1"].deadline > deadline and world.billing() == [world.hosts["n1"]]
    assert "cannot be saved" in world.record.warnings[0][1]
    world.record.disk_full = False
    assert len(world.run(2000).serving()) == 2


def test_a_machine_that_will_not_go_stays_on_the_bill_past_its_deadline(new_world):
    world = new_world(nodes=1, max_lifetime="10m")
    world.undeletable = {"n1"}
    assert world.run(3600).record.cost(world.now)["spent_usd"] == pytest.approx(2.0, abs=0.01)


def test_a_machine_that_will_not_go_gives_a_warning(new_world):
    world = new_world(nodes=2).run(200)
    world.undeletable = {"n1", "n2"}
    world.scale(1)
    assert ["may still bill" in text for _, text in world.run(600).record.warnings] == [True]


def test_a_node_whose_reply_to_an_update_was_lost_goes_back_with_the_others(new_world):
    world = new_world(nodes=2).run(200)
    serial = world.apply(envs={"REPLY_LOST": "n2"})
    assert world.run(200).record.answer_to(serial).error
    assert [host.revision for host in world.billing()] == [{}, {}]


def test_the_record_is_still_watched_after_a_look_at_it_has_failed(new_world, monkeypatch):
    def on_disk(_):
        if looks.pop() == "fails":
            raise OSError(errno.ESTALE, "Stale file handle")
        return False

    world, looks = new_world().run(200), ["is gone", "fails"]
    monkeypatch.setattr(type(world.record), "on_disk", property(on_disk))
    assert not world.run(200).billing()
