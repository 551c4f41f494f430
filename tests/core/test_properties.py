"""The pure logic, under seeded random histories."""

from types import SimpleNamespace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from envfleet import RolloutLost
from envfleet.balancer.placement import Placement
from envfleet.node import replies
from envfleet.node.gate import Gate
from envfleet.node.leases import Leases
from envfleet.wire.messages import Room
from envfleet.wire.room import NO_NEEDS

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
names = st.sampled_from("abcdef")


class LeaseHistory(RuleBasedStateMachine):
    SLOTS, TIMEOUT = 3, 4.0

    def __init__(self):
        super().__init__()
        self.leases, self.silence, self.steady, self.dirty = Leases(), {}, {}, set()

    @rule(name=names)
    def open(self, name):
        room = len(self.silence) + len(self.dirty) < self.SLOTS and name not in {*self.silence, *self.dirty}
        assert self.leases.grant(name, self.SLOTS) == room
        if room:
            self.silence[name] = self.steady[name] = 0

    @rule(name=names)
    def touch(self, name):
        self.leases.touch(name)
        if name in self.silence:
            self.silence[name] = self.steady[name] = 0

    @rule(name=names)
    def release(self, name):
        self.leases.release(name)
        if self.silence.pop(name, None) is not None:
            self.dirty.add(name)

    @rule(name=names)
    def clean(self, name):
        self.leases.cleaned(name)
        self.dirty.discard(name)

    @rule(seconds=st.sampled_from([0.25, 1.0, 1000.0]), times=st.integers(1, 4))
    def wait(self, seconds, times):
        for _ in range(times):
            for name in self.silence:
                self.silence[name] += seconds
                self.steady[name] += min(seconds, 1.0)
            for name in self.leases.advance(seconds, self.TIMEOUT):
                assert self.steady[name] >= self.TIMEOUT, "a lease ran out early, or through the node's own stall"
                self.release(name)

    @invariant()
    def slots_are_neither_lost_nor_shared(self):
        assert set(self.leases.held) == set(self.silence) and self.leases.leaving == self.dirty
        assert self.leases.busy <= self.SLOTS

    @invariant()
    def silent_owners_lose_their_slots(self):
        assert all(self.steady[name] <= self.TIMEOUT + 2 for name in self.silence)


class PlacementHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.placement, self.free, self.queues, self.count = Placement(lambda node, needs: 0), {}, {}, 0
        self.at_ease = {}

    @rule(node=st.sampled_from("xyz"), free=st.integers(-1, 4), under_pressure=st.booleans())
    def offer(self, node, free, under_pressure):
        self.placement.offer(node, free, Room(), under_pressure=under_pressure)
        self.at_ease[node] = not under_pressure
        self.free[node] = max(free, 0)

    @rule(client=st.sampled_from("pq"), count=st.integers(1, 4))
    def enqueue(self, client, count):
        for self.count in range(self.count + 1, self.count + 1 + count):  # noqa: B020
            self.placement.enqueue(f"{client}{self.count}", client, NO_NEEDS)
            self.queues.setdefault(client, []).append(f"{client}{self.count}")

    @precondition(lambda self: any(self.queues.values()))
    @rule(data=st.data())
    def withdraw(self, data):
        rollout = data.draw(st.sampled_from([name for queue in self.queues.values() for name in queue]))
        assert self.placement.withdraw(rollout) and not self.placement.withdraw(rollout)
        self.queues[rollout[0]].remove(rollout)

    @rule()
    def assign(self):
        last = None
        for rollout, node in self.placement.assign():
            client = rollout[0]
            ranks = {each: (self.at_ease[each], free) for each, free in self.free.items() if free}
            assert ranks[node] == max(ranks.values())
            assert client != last or not any(queue for other, queue in self.queues.items() if other != client)
            assert self.queues[client].pop(0) == rollout
            self.free[node] -= 1
            last = client
        assert not (any(self.free.values()) and any(self.queues.values()))
        assert self.placement.waiting == sum(map(len, self.queues.values()))


TestLeases, TestPlacement = LeaseHistory.TestCase, PlacementHistory.TestCase
TestLeases.settings = TestPlacement.settings = seeded


@seeded
@given(st.lists(st.sampled_from(["plain", "concurrent", "exclusive", "terminal"]) | st.integers(0, 9), max_size=40))
def test_the_gate_keeps_its_order_and_starves_nobody(events):
    gate, running, waiting = Gate(), [], []

    def start(jobs):
        for job in jobs:
            earlier = {other.order for other in waiting[: waiting.index(job)]}
            assert not earlier & {"exclusive", "terminal"} and (job.order == "concurrent" or not earlier)
            waiting.remove(job)
            running.append(job)
        orders = [job.order for job in running]
        assert orders.count("plain") <= 1 and (len(orders) == 1 or not {"exclusive", "terminal"} & set(orders))
        if not {"exclusive", "terminal"} & {job.order for job in running + waiting}:
            assert all(job.order == "plain" and "plain" in orders for job in waiting)

    for number, event in enumerate(events):
        if isinstance(event, str):
            waiting.append(SimpleNamespace(order=event, number=number))
            start(gate.arrive(waiting[-1]))
        elif running:
            start(gate.finish(running.pop(event % len(running))))
    while running:
        start(gate.finish(running.pop()))
    assert not waiting


@seeded
@given(st.lists(st.tuples(st.sampled_from(["send", "finish"]), names), max_size=60))
def test_a_request_runs_once_and_a_dropped_reply_is_never_run_again(events):
    large_replies = replies.LargeReplies()
    kept, running, runs, heard = replies.Replies(large_replies), {}, [], []
    large = bytes(replies.MAX_KEPT_BYTES // 2)
    for event, key in events:
        if event == "finish" and key in running:
            running.pop(key)(True, large if key < "d" else key.encode())
        elif event == "send":
            try:
                once = kept.first(key, lambda ok, body, key=key: heard.append((key, body)))
            except RolloutLost:
                assert key < "d" and key in runs
            else:
                if once is not None:
                    running[key] = once
                    runs.append(key)
        assert large_replies.total <= replies.MAX_KEPT_BYTES
    assert len(runs) == len(set(runs))
    assert all(body is large if key < "d" else body == key.encode() for key, body in heard)
    kept.clear()
    assert large_replies.total == 0
