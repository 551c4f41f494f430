"""Keeps state wherever a test's code puts it."""

import ctypes
import dataclasses
import enum
import os
import random
import sqlite3
import threading
from pathlib import Path
from random import choice  # noqa: F401

import envfleet

HERE = Path(__file__).parent
SECRET = os.urandom(8).hex()
MISSING = object()
ROOMS = [{"key": os.urandom(4).hex()}, {"key": "plain"}]
FIRST_ROOM = ROOMS[0]
TASKS = [{"tries": 0}, {"tries": 0}]
DICE = random.Random()
HANDLERS = {"double": lambda number: 2 * number}
LARGE = list(range(4000))
DATABASE = sqlite3.connect(":memory:")
COUNT = 0
DOOMED = "here"
LOG, PER_THREAD = [], threading.local()
add_to_log = LOG.append


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Item:
    name: str
    tags: list = dataclasses.field(default_factory=list)


class Store:
    def __init__(self):
        self.lock, self.rows = threading.Lock(), []


def make_counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def remember(word, seen=[], default=MISSING):  # noqa: B006
    seen.append(word)
    return seen, default is MISSING


STORE, step = Store(), make_counter()


def run_code(env, code):
    """Run statements in this module's globals, and give the value of the last line."""
    *statements, last = code.strip().split("\n")
    scope = {"self": env}
    exec("\n".join(statements), globals(), scope)
    return repr(eval(last, globals(), scope))


class Stateful(envfleet.ShellTools, envfleet.Environment):
    __slots__ = ("in_slot",)
    shell_lasting = True
    visits = []

    def setup(self, task):
        self.task = task
        return run_code(self, task.get("setup", "None"))

    @envfleet.tool
    def run(self, code: str):
        return run_code(self, code)

    @envfleet.tool
    async def run_in_loop(self, code: str):
        return run_code(self, code)

    @envfleet.tool
    def take_name(self, name: str):
        """Have this process go by a name, under which a test finds it."""
        ctypes.CDLL(None).prctl(15, name.encode())

    def wait(self):
        threading.Event().wait()

    async def wait_in_loop(self):
        import asyncio

        await asyncio.Event().wait()

    def reward(self, completion, ground_truth):
        return 1.0
