"""A node's rollout, as lists of events and under seeded random histories."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from core.test_properties import seeded
from envfleet import CallTimeout, FleetError, RolloutLost
from envfleet.moves import IllegalMove
from envfleet.node.rollout_state import (
    MAX_INTERRUPT_CHECKS,
    MAX_STOP_CHECKS,
    Arrived,
    Cancel,
    Clean,
    Cleaned,
    Closed,
    Copied,
    Ended,
    Forget,
    FreeSlot,
    Interrupt,
    Interrupted,
    Operation,
    Release,
    Replied,
    RolloutState,
    RunClose,
    ServerReady,
    Settle,
    Start,
    TimerFired,
    Wait,
)

DIED = RolloutLost("The server ended.", reason="server_died")


def call(order="plain"):
    return Operation("play", order, 1.0)


def opened(shared=False):
    state = RolloutState("r", shared)
    setup = Operation("setup", "exclusive", 1.0)
    for event in (Arrived(setup), ServerReady(), Replied(setup)):
        state.handle(event, 0)
    return state


def timed_out(state, now=0):
    """A call that has just run past its time."""
    state.handle(Arrived(slow := call()), now)
    answer, *stopping = state.handle(TimerFired(slow), now + 1)
    assert isinstance(answer.fault, CallTimeout) and stopping == [Cancel(slow), Interrupt(slow, now), Wait(slow)]
    return slow


def test_setup_waits_for_the_server():
    state, setup = RolloutState("r", False), Operation("setup", "exclusive", 1.0)
    assert state.handle(Arrived(setup), 0) == []
    assert state.handle(ServerReady(), 1) == [Start(setup)]
    assert state.handle(Replied(setup), 2) == [Settle(setup)] and state.phase == "open"


@pytest.mark.parametrize("order", ["plain", "concurrent", "exclusive"])
@pytest.mark.parametrize("last", [Replied, Interrupted])
def test_nothing_starts_until_the_server_has_replied_and_the_interrupt_is_over(order, last):
    state = opened()
    slow, first = timed_out(state), Interrupted if last is Replied else Replied
    assert state.handle(Arrived(later := call(order)), 2) == []
    assert state.handle(first(slow), 3) == []
    assert state.handle(last(slow), 4) == [Start(later)]


def test_what_a_timed_out_call_gives_late_reaches_nobody():
    state = opened()
    slow = timed_out(state)
    state.handle(Interrupted(slow), 2)
    assert state.handle(Replied(slow, CallTimeout("Interrupted."), ends_rollout=True, ends_episode=True), 3) == []
    assert state.phase == "open" and not state.episode_over


def test_the_timer_of_a_call_that_has_just_finished_does_nothing():
    state = opened()
    state.handle(Arrived(quick := call()), 0)
    state.handle(Arrived(later := call()), 0)
    assert state.handle(Replied(quick), 1) == [Settle(quick), Start(later)]
    assert state.handle(TimerFired(quick), 1) == []


def test_an_interrupt_spares_a_call_beside_it_and_what_that_started():
    state = opened()
    slow, beside = call(), call("concurrent")
    state.handle(Arrived(slow), 0)
    state.handle(Arrived(beside), 0.5)
    assert state.handle(TimerFired(slow), 1)[1:] == [Cancel(slow), Wait(slow)]
    assert state.handle(Replied(beside), 1.1) == [Settle(beside)]
    assert state.handle(TimerFired(slow), 1.2) == [Cancel(slow), Interrupt(slow, 1.1), Wait(slow)]


def test_a_shared_server_is_never_interrupted_and_one_that_is_stuck_is_retired():
    state = opened(shared=True)
    state.handle(Arrived(slow := call()), 0)
    actions = [action for _ in range(MAX_STOP_CHECKS + 1) for action in state.handle(TimerFired(slow), 1)]
    assert not any(isinstance(action, Interrupt) for action in actions) and actions[-1] == RunClose(stuck=True)
    assert state.handle(Closed(late=False), 7) == [Clean(stuck=True)]


def test_an_idle_rollout_with_nothing_to_close_does_not_wait_for_its_shared_server():
    assert opened(shared=True).handle(Ended(None), 1) == [Release(None), Forget(), Clean(stuck=False)]


def test_a_slow_interrupt_is_waited_for_longer_than_a_call_that_will_not_stop():
    state = opened()
    slow = timed_out(state)
    assert all(state.handle(TimerFired(slow), 2) == [Wait(slow)] for _ in range(MAX_INTERRUPT_CHECKS - 1))
    release, clean = state.handle(TimerFired(slow), 62)
    assert "could not be stopped" in release.fault.message and isinstance(clean, Clean)


def test_a_dead_server_fails_the_running_and_the_queued_and_is_not_asked_to_close():
    state = opened()
    running, queued = call(), call()
    state.handle(Arrived(running), 0)
    state.handle(Arrived(queued), 0)
    ending = state.handle(Ended(DIED, server_alive=False, server_closes=True), 1)
    assert ending == [Release(DIED), Settle(running, DIED), Settle(queued, DIED), Clean(stuck=False)]
    assert state.handle(Replied(running), 2) == [] and state.handle(Ended(None), 2) == []
    assert state.handle(Cleaned(), 3) == [FreeSlot()]


def test_a_fault_that_a_tool_reports_ends_the_rollout_before_a_queued_reward_can_run():
    state, down = opened(), FleetError("The database is down.")
    tool, reward = call(), call("exclusive")
    state.handle(Arrived(tool), 0)
    state.handle(Arrived(reward), 0)
    actions = state.handle(Replied(tool, down, ends_rollout=True), 1)
    assert actions == [Release(down), Settle(tool, down), Settle(reward, down), RunClose(stuck=False)]


def test_a_slot_cannot_be_freed_twice():
    state = opened()
    state.handle(Ended(None), 0)
    state.handle(Cleaned(), 1)
    with pytest.raises(IllegalMove):
        state.handle(Cleaned(), 2)


class RolloutHistory(RuleBasedStateMachine):
    """Plays the server, the fork server and the timers, each as late as it likes."""

    @initialize(shared=st.booleans(), twin=st.booleans())
    def start(self, shared, twin):
        self.state, self.shared, self.now = RolloutState("r", shared), shared, 0
        self.sent, self.started, self.answers = [], [], []
        self.in_server, self.interrupts, self.timers, self.owed = [], [], [], [Copied(False) if twin else ServerReady()]
        self.released = self.freed = 0
        if not twin:
            self.arrive(Operation("setup", "exclusive", 1.0))

    def tell(self, event):
        self.now += 1
        for action in self.state.handle(event, self.now):
            match action:
                case Start(operation):
                    assert not self.interrupts, "an interrupt that is on its way could strike it"
                    assert not self.released
                    self.started.append(operation)
                    self.in_server.append(operation)
                    self.timers.append(operation)
                case Interrupt(operation):
                    assert not self.shared
                    assert all(other in self.answers for other in self.in_server), "it would strike a live call"
                    self.interrupts.append(operation)
                case Settle(operation):
                    self.answers.append(operation)
                case Wait(operation):
                    self.timers.append(operation)
                case Release():
                    self.released += 1
                case RunClose():
                    self.owed += [Closed(late=False), Closed(late=True)]
                case Clean():
                    self.owed.append(Cleaned())
                case FreeSlot():
                    self.freed += 1

    def arrive(self, operation):
        self.sent.append(operation)
        self.tell(Arrived(operation))

    @rule(order=st.sampled_from(["plain", "plain", "concurrent", "exclusive", "terminal"]), fork=st.integers(0, 9))
    def request(self, order, fork):
        self.arrive(call(order) if fork else Operation("fork", "exclusive", 1.0))

    @precondition(lambda self: self.in_server)
    @rule(data=st.data(), luck=st.integers(0, 19))
    def reply(self, data, luck):
        self.in_server.remove(operation := data.draw(st.sampled_from(self.in_server)))
        self.tell(Replied(operation, FleetError("Down.") if luck > 17 else None, ends_rollout=luck > 18))

    @precondition(lambda self: self.interrupts)
    @rule()
    def finish_an_interrupt(self):
        self.tell(Interrupted(self.interrupts.pop(0)))

    @precondition(lambda self: self.timers and (self.state.phase != "opening" or len(self.sent) > 5))
    @rule(data=st.data())
    def fire_a_timer(self, data):
        self.timers.remove(operation := data.draw(st.sampled_from(self.timers)))
        self.tell(TimerFired(operation))

    @precondition(lambda self: self.owed)
    @rule()
    def deliver(self):
        self.tell(self.owed.pop(0))

    @precondition(lambda self: len(self.sent) > 8)
    @rule(alive=st.booleans(), closes=st.booleans())
    def end(self, alive, closes):
        self.tell(Ended(None if alive else DIED, alive, closes))

    @invariant()
    def nothing_runs_or_is_answered_twice(self):
        assert len(set(self.started)) == len(self.started) and len(set(self.answers)) == len(self.answers)

    @invariant()
    def calls_that_cannot_overlap_start_in_their_order(self):
        in_turn = [operation for operation in self.started if operation.order != "concurrent"]
        assert in_turn == sorted(in_turn, key=self.sent.index)

    def teardown(self):
        """With only its timers left to act, every request gets its answer. Then the slot comes back, once."""
        if not hasattr(self, "state"):
            return
        while self.owed or self.timers:
            self.tell(self.owed.pop(0) if self.owed else TimerFired(self.timers.pop(0)))
        assert sorted(self.answers, key=self.sent.index) == self.sent
        self.tell(Ended(None))
        while self.owed:
            self.deliver()
        assert (self.released, self.freed, self.state.phase) == (1, 1, "gone")


TestRollout = RolloutHistory.TestCase
TestRollout.settings = seeded
