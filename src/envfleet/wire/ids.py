"""Rollouts' names and ids.

Whoever opens a rollout makes up a name for it. The node that takes it adds its own tag, and that is the rollout's id.
So any balancer can tell from an id which node to ask, and a node that has restarted is asked for none of its old ones.
"""

import itertools
import os
import re
from collections.abc import Iterator

NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
ROLLOUT_ID = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def new_name() -> str:
    """A name that no other rollout has."""
    return os.urandom(10).hex()


def new_tag() -> str:
    """The tag of one run of a node's agent."""
    return os.urandom(5).hex()


def new_keys() -> Iterator[str]:
    """Keys for requests that must run once, unlike those of any other sender."""
    sender = os.urandom(4).hex()
    return (f"{sender}{number}" for number in itertools.count())


def rollout_id(name: str, tag: str, retries: int = 0) -> str:
    """The id on the node with this tag. `retries` counts the failed tries to open it, so that no id is used twice."""
    return f"{name}-{retries}-{tag}" if retries else f"{name}-{tag}"


def tag_of(rollout: str) -> str:
    """The tag of the node that an id leads to."""
    return rollout.rpartition("-")[2]


def attempt_name(first_id: str, number: int) -> str:
    """The name under which a lost rollout is opened again, by which its records can be found from its first id."""
    return f"{first_id}.{number}"


def is_attempt_of(rollout: str, first_id: str) -> bool:
    """Whether an id is that of a rollout's first attempt, or of a later one."""
    return rollout == first_id or rollout.rpartition(".")[0] == first_id
