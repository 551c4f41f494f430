"""Globals that are awkward to follow come back in a module that is imported anew."""

import sys
from types import ModuleType

import pytest

from envfleet.errors import Unsaveable
from envfleet.guest.state import pickling
from envfleet.guest.state.own_code import OwnCode
from envfleet.guest.state.shared import SharedVariables

ACCOUNT = """
import threading
class Account:
    def __init__(self):
        self.lock, self.balance = threading.Lock(), 0
"""
DATA_SET = "DATA = {str(number): bytes([number]) * (2**19 - 64) for number in range(64)}\n"
NEW_EACH_TIME = "import os; DATA = [os.urandom(9 * 2**20), []]"
# Each is a module, a change to it, and what must be true once it is restored.
CASES = {
    "replaced by an equal object": (
        "STATE = {'items': []}",
        "STATE['items'] = items = []",
        "items is STATE['items']",
    ),
    "an equal object of another variable": (
        "FIRST, SECOND = [[]], [[]]",
        "SECOND[0] = FIRST[0]",
        "SECOND[0] is FIRST[0]",
    ),
    "items that cannot be pickled": (
        ACCOUNT + "LISTED, BY_ID = [Account(), Account()], {7: Account()}",
        "LISTED[0].balance = 1; LISTED.reverse(); BY_ID[7].balance = 2",
        "[each.balance for each in (*LISTED, BY_ID[7])] == [0, 1, 2]",
    ),
    "after a data set": (
        DATA_SET + "class Game: board = [[0] * 100 for _ in range(100)]",
        "Game.board[0][0] = 1",
        "Game.board[0][0] == 1",
    ),
    "deep in a large one": (
        "DB = {'users': {n: {'balance': 0, 'bio': str(n) * 500} for n in range(1000)}}",
        "DB['users'][7]['balance'] = 5",
        "DB['users'][7]['balance'] == 5",
    ),
    "part of one that is too large to copy": (
        "DATA = ALIAS = AGAIN = [bytes(12 * 2**20), []]",
        "part = DATA[1]",
        "part is DATA[1]",
    ),
    "too large to copy, and new at each import": (NEW_EACH_TIME, "DATA[1] = 5", "DATA[1] == 5"),
    "beside a constant that is over the limit": ("TEXT, SEEN = (bytes(17 * 2**20),), []", "SEEN.append(1)", "SEEN"),
    "a descriptor": (
        "class Counter:\n  count = 0\n  def __get__(self, *_): self.count += 1; return self.count\n"
        "class Game: turn = Counter()",
        "Game.turn",
        "Game.turn == 2",
    ),
    "an enum's value": (
        "import enum\nclass Team(enum.Enum): RED = []; BLUE = [0]",
        "Team.RED.value.append(1); chosen = Team.RED",
        "Team.RED.value == [1] and chosen is Team.RED",
    ),
}
# Each is a module whose `THING` is saveable as it is, and a change after which it is not.
NOTICED = {
    "a started generator": ("THING = (n // 9 for n in range(99)); next(THING)", "next(THING)"),
    "a database in memory": (
        "import sqlite3; THING = sqlite3.connect(':memory:'); THING.execute('create table t (a)')",
        "THING.execute('drop table t')",
    ),
    "slots with a lock": (
        ACCOUNT.replace("    def", "    __slots__ = 'lock', 'balance'\n    def") + "THING = Account()",
        "THING.balance = 1",
    ),
}


@pytest.fixture
def imported(monkeypatch, tmp_path):
    def run(source):
        monkeypatch.setitem(sys.modules, "awkward", module := ModuleType("awkward"))
        module.__file__ = f"{tmp_path}/awkward.py"
        exec(source, vars(module))
        return vars(module), SharedVariables(OwnCode(str(tmp_path)), {}, {})

    return run


def restored(imported, source, change):
    scope, old = imported(source)
    exec(change, scope)
    changes, names = old.changes()
    pickled, first = pickling.dump(changes, 2**25, old.name_of, names), old.first()
    assert len(first) < 9 * 2**20
    scope, new = imported(source)
    changes, _ = pickling.load(pickled, new.take_first(first, []))
    new.check_covers(changes)
    new.apply(changes)
    return scope


@pytest.mark.parametrize("case", CASES)
def test_a_change_to_a_global_comes_back(case, imported):
    source, change, expected = CASES[case]
    assert eval(expected, restored(imported, source, change))


@pytest.mark.parametrize("case", NOTICED)
def test_a_change_that_cannot_be_saved_is_noticed(case, imported):
    source, change = NOTICED[case]
    restored(imported, source, "")
    with pytest.raises(Unsaveable, match=r"`awkward\.THING` has changed"):
        restored(imported, source, change)


@pytest.mark.parametrize("change", ["", "part = DATA[1]"])
def test_a_large_global_must_be_the_same_at_each_import(change, imported):
    with pytest.raises(Unsaveable, match=r"`awkward\.DATA` is not what it was"):
        restored(imported, NEW_EACH_TIME, change)


@pytest.mark.parametrize("source", ["DATA = [bytes(17 * 2**20)]", "A, B, DATA = ([bytes(12 * 2**20)] for _ in 'abc')"])
def test_a_global_over_the_limits_needs_files_only(source, imported):
    _, variables = imported(source)
    with pytest.raises(Unsaveable, match=r"`awkward\.DATA` is over the limits"):
        variables.changes()
    assert not variables.changes(files_only=True)[0].values
