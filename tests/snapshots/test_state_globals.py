"""Globals that are awkward to follow come back in a module that is imported anew."""

import sys
from types import ModuleType

import pytest

from envfleet.guest.state import pickling
from envfleet.guest.state.own_code import OwnCode
from envfleet.guest.state.shared import SharedVariables

ACCOUNT = """
import threading
class Account:
    def __init__(self):
        self.lock, self.balance = threading.Lock(), 0
"""
DATA_SET = "DATA = {str(number): bytes([number]) * (2**17 - 64) for number in range(100)}\n"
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
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_to_a_global_comes_back(case, monkeypatch, tmp_path):
    source, change, expected = CASES[case]

    def imported():
        monkeypatch.setitem(sys.modules, "awkward", module := ModuleType("awkward"))
        module.__file__ = f"{tmp_path}/awkward.py"
        exec(source, vars(module))
        return vars(module), SharedVariables(OwnCode(str(tmp_path)), {}, {})

    scope, old = imported()
    exec(change, scope)
    changes, names = old.changes()
    pickled, first = pickling.dump(changes, 2**20, old.name_of, names), old.first()
    scope, new = imported()
    new.apply(pickling.load(pickled, new.take_first(first, []))[0])
    assert eval(expected, scope)
