import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.simulation import Policy, Workload, simulate
from envfleet.cost import ledger
from envfleet.cost.budget import Allowance
from envfleet.cost.ledger import Rental
from envfleet.cost.money import dollars
from envfleet.cost.scaling import LONGEST_PAUSE, Scaler

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def sizes(demands, least=1, most=8):
    """One demand for every ten seconds, on nodes of four slots that boot in a minute."""
    scaler, size, seen = Scaler(4), least, []
    for step, demand in enumerate(demands):
        size = scaler.wanted(step * 10.0, demand=demand, size=size, least=least, most=most, boot=60)
        seen.append(size)
    return seen


@quick
@given(st.lists(st.integers(0, 60), max_size=40), st.integers(0, 3), st.integers(0, 60))
def test_size_stays_in_bounds_and_settles_at_what_is_needed(history, least, last):
    seen = sizes(history + [last] * int(1.3 * LONGEST_PAUSE / 10), least)
    assert all(least <= size <= 8 for size in seen)
    assert seen[-1] == max(least, min(8, math.ceil(last / 4)))


@quick
@given(st.integers(2, 30), st.integers(1, 170))
def test_a_trainers_rhythm_is_learnt_from_one_pause(generate, update):
    beat = [32] * generate + [0] * update
    assert set(sizes(beat * 6)[len(beat) :]) == {8}


def test_a_first_brief_queue_adds_no_node():
    assert set(sizes([0, 32, 0, 0])) == {1}


@quick
@given(st.lists(st.tuples(st.floats(0.01, 50), st.floats(1, 1800)), min_size=1, max_size=8), st.floats(0, 20))
def test_renewals_only_add_time_and_only_what_is_paid_for(nodes, spare):
    shifts = [Rental(str(n), price, started=0, deadline=100 + left) for n, (price, left) in enumerate(nodes)]
    allowance = Allowance(spare - Allowance(0, 180).free(shifts, 100), 180)
    renewed = allowance.renewals(shifts, shifts, 100)
    for shift in shifts:
        assert renewed.get(shift.node, math.inf) > shift.deadline
        shift.deadline = renewed.get(shift.node, shift.deadline)
    assert allowance.free(shifts, 100) > -1e-6 and len(set(renewed.values())) <= 1


def test_the_ledger_sums_by_cloud_and_market():
    shifts = [
        Rental("n1", 1.0, "aws", True, 4, started=0, ended=3600, opened=1500, busy_seconds=3600 * 4),
        Rental("n2", 1.0, "aws", True, 4, started=0, deadline=3500, ended=9999),
        Rental("n3", 3.0, "gcp", False, 4, started=0, opened=500),
        Rental("n4", None, "never launched", ended=5),
    ]
    cost = ledger.summary(shifts, now=7200, shutdown=100)
    assert [tuple(row.values()) for row in cost["markets"]] == [("aws", "spot", 2, 2, 2), ("gcp", "on-demand", 1, 2, 6)]
    assert [cost[key] for key in ("spent_usd", "hourly_usd", "usd_per_1000_rollouts", "idle_share")] == [8, 3, 4, 0.75]


def test_a_small_price_never_reads_as_free():
    amounts = [None, 0, 0.00004, 0.0075, 0.06, 0.1, 1234.5]
    assert list(map(dollars, amounts)) == ["unknown", "$0.00", "$0.000040", "$0.0075", "$0.060", "$0.10", "$1,234.50"]


def test_the_simulation_agrees_with_arithmetic_and_finishes_all_work():
    even = Workload(((600, 3, 64),), update=100, rollout=49.5, spread=0)
    fixed = simulate(even, Policy(least=2, most=2), 0, length=3600)
    assert (fixed.cost, fixed.waiting, fixed.queueing) == (pytest.approx(2), 150, 0)
    elastic = simulate(even, Policy(least=0, most=2, spot=True, preemptions=5), 0, length=3600)
    assert elastic.rollouts == fixed.rollouts == 192
    assert elastic.node_hours < fixed.node_hours and elastic.waiting >= fixed.waiting + 150
