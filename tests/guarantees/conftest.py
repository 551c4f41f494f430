import pytest

from guarantees.helpers import AWKWARD, HANDMADE, OPEN, api_of, serving
from support import until


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("awkward"), AWKWARD, recovery="replay") as rig:
        yield rig


@pytest.fixture(scope="module")
def mcp_rig(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("handmade"), HANDMADE, servers_per_node=2) as rig:
        yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect() as fleet:
        yield fleet


@pytest.fixture
async def mcp_fleet(mcp_rig):
    async with mcp_rig.connect() as fleet:
        yield fleet


@pytest.fixture
def api(rig):
    """Closes whatever the test left open."""
    yield (api := api_of(rig))
    for record in api.ok("GET", f"{OPEN}?limit=1000")["records"]:
        if record["outcome"] == "open":
            api.ok("DELETE", f"{OPEN}/{record['id']}")
    until(lambda: api.busy() == 0)
