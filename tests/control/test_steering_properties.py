"""The controller under seeded random histories, in simulated time."""

import logging

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from control.world import World
from envfleet.controller.providers.base import Offer
from envfleet.cost.budget import HORIZON

OFFERS = [Offer(1.0, region="a", spot=True), Offer(1.5, region="b", spot=True), Offer(3.0)]
pauses = st.sampled_from([10, 60, 300, 900])


class Tracebacks(logging.Handler):
    """The controller logs a bug of its own, such as an illegal move, and goes on."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        if record.exc_info:
            self.seen.append(record.exc_info[1])


class FleetHistory(RuleBasedStateMachine):
    world = None

    @initialize(total=st.floats(0.05, 12), hourly=st.floats(1, 15), least=st.integers(0, 6))
    def start(self, total, hourly, least):
        self.total, self.hourly, self.tracebacks = total, hourly, Tracebacks()
        logging.getLogger("envfleet").addHandler(self.tracebacks)
        budget = {"total": total, "hourly": hourly}
        self.world = World(OFFERS, nodes={"min": least, "max": 8}, budget=budget, max_lifetime="3h")
        self.world.demand = 9
        self.world.run(200)

    def alive(self):
        return [name for name, host in self.world.hosts.items() if host.ended > self.world.now]

    @rule(demand=st.integers(0, 40), pause=pauses)
    def demand(self, demand, pause):
        self.world.demand = demand
        self.world.run(pause)

    @precondition(alive)
    @rule(data=st.data(), freeze=st.booleans(), pause=pauses)
    def lose_a_node(self, data, freeze, pause):
        name = data.draw(st.sampled_from(self.alive()))
        if freeze:
            self.world.hosts[name].frozen = True
        else:
            self.world.preempt(name)
        self.world.run(pause)

    @rule(offer=st.sampled_from(OFFERS))
    def change_capacity(self, offer):
        self.world.no_capacity ^= {offer}

    @rule(what=st.sampled_from(["broken", "network_down", "disk_full"]), pause=pauses)
    def break_or_mend(self, what, pause):
        holder = self.world.record if what == "disk_full" else self.world
        setattr(holder, what, not getattr(holder, what))
        self.world.run(pause)

    @rule(pause=pauses, stall=st.booleans())
    def lose_the_controller_for_a_while(self, pause, stall):
        if stall:
            self.world.stall_controller(pause)
        else:
            self.world.kill_controller()
            self.world.run(pause).restart_controller()

    @rule(size=st.integers(0, 9), pause=st.sampled_from([0, 60]))
    def scale(self, size, pause):
        self.world.scale(size)
        self.world.run(pause)

    @rule(breaks=st.sampled_from(["", "n1", "n2"]), pause=st.sampled_from([0, 20, 300]))
    def update(self, breaks, pause):
        self.world.apply(envs={"BREAKS": breaks})
        self.world.run(pause)

    @invariant()
    def the_controller_meets_no_bug(self):
        assert not self.tracebacks.seen

    @invariant()
    def every_machine_that_bills_is_on_record(self):
        billing = {
            name for name, host in self.world.hosts.items() if any(host is each for each in self.world.billing())
        }
        assert billing <= {node.id for node in self.world.record.nodes}

    @invariant()
    def the_hourly_budget_holds(self):
        assert sum(host.offer.hourly_usd for host in self.world.billing()) <= self.hourly + 1e-6

    @invariant()
    def no_command_is_answered_twice_or_dropped(self):
        answered = [answer.serial for answer in self.world.record.answers]
        assert len(answered) == len(set(answered))
        assert {*answered, *self.world.commands} == set(range(1, self.world.serial + 1))

    def teardown(self):
        """With the controller dead for good, the machines end by themselves, within the budget."""
        if (world := self.world) is None:
            return
        logging.getLogger("envfleet").removeHandler(self.tracebacks)
        world.kill_controller()
        world.run(int(HORIZON) + 200).close()
        assert not world.billing()
        assert world.bill() <= self.total + 1e-6
        spent = world.record.cost(world.now)["spent_usd"]
        assert world.bill() - 1e-6 <= spent
        assert spent <= self.total + 1e-6 or any(rental.removal_failed for rental in world.record.rentals)


TestFleet = FleetHistory.TestCase
TestFleet.settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
)
