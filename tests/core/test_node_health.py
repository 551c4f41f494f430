"""A balancer's view of a node, as lists of events and under seeded random histories."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from core.test_properties import seeded
from envfleet import LaunchError, LimitExceeded
from envfleet.balancer.node_health import (
    LOST_AFTER,
    SUSPECT_AFTER,
    AddTag,
    Changed,
    Connected,
    CountLost,
    Disconnected,
    GiveUp,
    NodeHealth,
    OpenSent,
    Removed,
    RemoveTag,
    RequestRefused,
    RolloutOpened,
    Ticked,
    TurnedAway,
)
from envfleet.errors import to_wire
from envfleet.wire.messages import NodeFacts, NodeHello, NodeLoad

REFUSED = TurnedAway(LaunchError("Nothing listens.", reason="refused"))
NO_ANSWER = TurnedAway(LaunchError("It timed out.", reason="unreachable"))


def hello(*rollouts, tag="t", free=4):
    return NodeHello(NodeFacts(id="n", tag=tag, pid=1, state="ready", slots=4), NodeLoad(free=free), list(rollouts))


def after(*events):
    health = NodeHealth("", "https://node")
    for event in (Connected(0), hello(), *events):
        health.handle(event)
    return health


def test_a_node_takes_rollouts_only_once_it_has_greeted():
    health = NodeHealth("", "https://node")
    assert health.handle(Connected(0)) == [] and (health.state, health.free) == ("connecting", 0)
    assert health.handle(hello()) == [AddTag("t"), Changed()] and (health.id, health.state, health.free) == (
        "n",
        "ready",
        4,
    )


def test_slots_that_were_asked_for_count_until_the_node_has_seen_the_request():
    health = after(OpenSent(), OpenSent(), NodeLoad(free=3, opens_seen=1))
    assert health.free == 2
    for event in (Disconnected(), Connected(opens_pending=1), hello(free=3)):
        health.handle(event)
    assert health.free == 2


def test_a_suspect_node_gets_no_new_rollouts_but_still_gets_requests():
    health = after(Ticked(SUSPECT_AFTER))
    assert (health.state, health.free, health.refusal("a")) == ("unreachable", 0, None)
    assert health.handle(Ticked(0)) == [Changed()] and health.free == 4


def test_a_dial_that_times_out_loses_nothing_by_itself():
    assert after(Disconnected(), NO_ANSWER, Ticked(LOST_AFTER - 1)).refusal("a") is None


def test_rollouts_that_it_only_heard_of_are_untouched_by_its_own_outage():
    health = after(Disconnected(), Connected(0), hello("theirs"), Disconnected())
    assert health.handle(REFUSED) == [Changed(), GiveUp()]
    assert health.handle(Connected(0)) == [] and health.handle(hello("theirs")) == [AddTag("t"), Changed()]
    assert health.refusal("theirs") is None


def test_only_a_rollout_that_was_called_lost_stays_lost_when_the_node_returns():
    health = after(RolloutOpened("a"), RolloutOpened("b"), Ticked(LOST_AFTER))
    assert health.handle(RequestRefused("a")) == [CountLost(["a"], health.lost_because)]
    for event in (Connected(0), hello("a", "b")):
        health.handle(event)
    assert health.refusal("a").reason == "node_lost" and health.refusal("b") is None
    health.handle(NodeLoad(ended=["a"]))
    assert health.refusal("a") is None


def test_a_restarted_node_loses_the_rollouts_of_its_last_run():
    health = after(RolloutOpened("a"), Disconnected(), Connected(0))
    removal, count, *rest = health.handle(hello(tag="new"))
    assert (removal.tag, count.rollouts, rest) == ("t", ["a"], [AddTag("new"), Changed()])
    assert "restarted" in removal.error.message


def test_a_node_that_ran_out_of_budget_is_not_reported_as_merely_lost():
    spent = to_wire(LimitExceeded("The budget ran out.", reason="budget"))
    health = after(NodeFacts(id="n", tag="t", pid=1, state="draining", ended_because=spent), Disconnected(), REFUSED)
    assert isinstance(health.refusal("a"), LimitExceeded)


def test_what_a_link_delivers_after_it_was_given_up_on_is_ignored():
    health = after(Ticked(LOST_AFTER))
    assert health.handle(NodeLoad(free=4)) == health.handle(hello()) == [] and health.free == 0


class NodeHistory(RuleBasedStateMachine):
    """Plays a node that may restart, and a link that may break at any moment."""

    def __init__(self):
        super().__init__()
        self.health, self.linked, self.greeted, self.removed = NodeHealth("", "https://node"), False, False, False
        self.run = self.count = 0
        self.held, self.told, self.counted, self.routes = set(), set(), [], set()

    def tell(self, event):
        for action in self.health.handle(event):
            match action:
                case GiveUp() if self.linked:
                    self.linked = self.greeted = False
                    self.tell(Disconnected())
                case CountLost():
                    self.counted += action.rollouts
                case AddTag():
                    self.routes.add(action.tag)
                case RemoveTag():
                    self.routes.remove(action.tag)

    @precondition(lambda self: not self.linked and not self.removed)
    @rule(outcome=st.sampled_from([None, None, REFUSED, NO_ANSWER]))
    def dial(self, outcome):
        self.linked = outcome is None
        self.tell(outcome or Connected(0))

    @precondition(lambda self: self.linked and not self.greeted)
    @rule()
    def greet(self):
        self.greeted = True
        self.tell(hello(*self.held, tag=str(self.run)))

    @precondition(lambda self: self.linked)
    @rule(restart=st.booleans())
    def disconnect(self, restart):
        self.linked = self.greeted = False
        self.tell(Disconnected())
        if restart:
            self.run, self.held = self.run + 1, set()

    @rule(silence=st.sampled_from([0, SUSPECT_AFTER, LOST_AFTER]))
    def tick(self, silence):
        self.tell(Ticked(silence))

    @rule(ours=st.booleans())
    def open(self, ours):
        self.count += 1
        self.held.add(rollout := f"{self.count}-{self.run}")
        if ours and self.greeted:
            self.tell(RolloutOpened(rollout))

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def request(self, data):
        rollout = data.draw(st.sampled_from(sorted(self.held)))
        if self.health.refusal(rollout) is not None:
            self.told.add(rollout)
            self.tell(RequestRefused(rollout))

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def end(self, data):
        self.held.remove(rollout := data.draw(st.sampled_from(sorted(self.held))))
        if self.greeted:
            self.tell(NodeLoad(free=4, ended=[rollout]))

    @precondition(lambda self: self.count > 6)
    @rule()
    def remove(self):
        self.removed = True
        self.tell(Removed("was removed"))

    @invariant()
    def a_rollout_that_was_called_lost_never_answers_again(self):
        assert all(self.health.refusal(rollout) for rollout in self.told & self.held)

    @invariant()
    def every_other_rollout_is_served_once_the_node_is_back(self):
        assert not self.greeted or not any(self.health.refusal(rollout) for rollout in self.held - self.told)

    @invariant()
    def no_loss_is_counted_twice_or_missed(self):
        assert len(self.counted) == len(set(self.counted)) and self.told <= set(self.counted)

    @invariant()
    def only_a_node_that_answers_is_offered_and_routed_to(self):
        assert self.greeted or not self.health.free
        assert len(self.routes) <= (0 if self.removed else 1)


TestNodeHealth = NodeHistory.TestCase
TestNodeHealth.settings = seeded
