"""Which cores pinned boxes are moved to."""

from hypothesis import given, settings
from hypothesis import strategies as st

from envfleet.runtimes.image.cores import LEAST_DEMAND, MARGIN, Demand, spread


@st.composite
def nodes(draw):
    other_load = draw(st.dictionaries(st.integers(0, 15), st.floats(0, 1), min_size=1, max_size=6))
    cores = st.lists(st.sampled_from(sorted(other_load)), min_size=1, unique=True).map(sorted)
    return draw(st.lists(st.builds(Demand, cores, st.floats(0, 1)), max_size=12)), other_load


def loads(boxes, other_load):
    return {core: load + sum(box.of_each for box in boxes if core in box.cores) for core, load in other_load.items()}


@settings(derandomize=True, deadline=None, database=None)
@given(nodes())
def test_no_box_is_left_where_another_core_would_serve_it_better(node):
    before, other_load = node
    after = [box._replace(cores=cores) for box, cores in zip(before, spread(before, other_load), strict=True)]
    load = loads(after, other_load)
    assert max(load.values()) <= max(loads(before, other_load).values()) + 1e-9
    for old, new in zip(before, after, strict=True):
        assert len(set(new.cores) & load.keys()) == len(old.cores)
        if new.of_each < LEAST_DEMAND:
            assert new == old
            continue
        for core in load.keys() - set(new.cores):
            assert max(load[own] for own in new.cores) - new.of_each <= load[core] + MARGIN + 1e-9


def test_busy_boxes_take_the_idle_cores():
    placed = spread([Demand([0], 0.25)] * 4, dict.fromkeys(range(4), 0))
    assert sorted(placed) == [[0], [1], [2], [3]]


def test_a_box_moves_away_from_other_work_and_otherwise_stays():
    assert spread([Demand([0], 1)], {0: 0.5, 1: 0}) == [[1]]
    assert spread([Demand([0], 1)], {0: 0.05, 1: 0}) == [[0]]
