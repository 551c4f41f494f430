"""Every request says how it is named, who may send it, and whether it runs once."""

from typing import get_args

from envfleet.auth import Scope
from envfleet.wire import messages

BASES = {messages.RolloutRequest, messages.NodeRequest, messages.FleetRequest}
# A repeat of one of these does no harm: it only reads, or it sets what the first has already set.
SAFE_TO_REPEAT = {messages.Close, messages.Touch, messages.Read, messages.ListFiles, messages.ReadLogs}
SAFE_TO_REPEAT |= {messages.Save, messages.ReadChunks}


def subclasses(base):
    return {kind for child in base.__subclasses__() for kind in (child, *subclasses(child))}


def test_every_request_is_declared_under_a_name_of_its_own():
    requests = subclasses(messages.Request) - BASES
    assert [kind for kind in requests if not {"op", "scope", "once", "reply_type"} <= vars(kind).keys()] == []
    assert requests == set(messages.REQUESTS.values())
    assert {kind.scope for kind in requests} <= {None, *get_args(Scope)}


def test_every_request_has_one_destination():
    assert [kind for kind in messages.REQUESTS.values() if len(BASES & set(kind.__mro__)) != 1] == []


def test_every_request_that_can_change_a_rollout_runs_once():
    assert {kind for kind in subclasses(messages.RolloutRequest) if not kind.once} == SAFE_TO_REPEAT
