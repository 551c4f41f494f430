import re

import pytest

from fronts.helpers import Api, ledger, ready
from rig import Rig
from support import until


@pytest.fixture(scope="module")
def rig(tmp_path_factory, scratch_home):
    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, ledger(folder), nodes=2, servers_per_node=2, lease_timeout=600) as rig:
        ready(rig)
        yield rig


class Owner(Api):
    """A caller that knows which rollouts it has opened, and has neither closed nor been told are lost."""

    def __init__(self, url, token):
        super().__init__(url, token)
        self.held = set()

    def __call__(self, method, path, body=None, **headers):
        status, reply = super().__call__(method, path, body, **headers)
        named = re.match(r"/v1/rollouts/([^/]+)(.*)", path)
        rollout, route = named.groups() if named else (headers.get("X_Session_ID"), path)
        done = (method, route) if status < 300 else None
        if done in {("POST", "/v1/rollouts"), ("POST", "/fork")}:
            self.held.add(reply["id"])
        elif done == ("POST", "/create"):
            self.held.add(rollout)
        elif done in {("DELETE", ""), ("POST", "/delete")} or status == 410:
            self.held.discard(rollout)
        return status, reply


def open_rollouts(api):
    return [
        record["id"] for record in api.ok("GET", "/v1/rollouts?limit=1000")["records"] if record["outcome"] == "open"
    ]


@pytest.fixture
def api(rig):
    """Closes what the test opened with it and still holds. Any other rollout that stays open fails the test."""
    api = Owner(rig.url, rig.token())
    yield api
    for rollout in list(api.held):
        api.ok("DELETE", f"/v1/rollouts/{rollout}")
    try:
        until(lambda: api.busy() == 0 and not open_rollouts(api), timeout=60)
    except AssertionError:
        leaked = open_rollouts(api)
        for rollout in leaked:  # So that the next test is not blamed too.
            api.ok("DELETE", f"/v1/rollouts/{rollout}")
        pytest.fail(f"Slots stayed busy after the test had closed all that it held. Still open: {leaked}")
